"""Time one job as ofwjax and as each peer do it, in the same process."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import numpy as np
import psutil
from threadpoolctl import threadpool_limits

LARGE = 100_000  # the bytes in a unit from which its share of the bandwidth is shown


@dataclass
class Case:
    """A job, which each contestant does in full.

    `score` turns what a contestant returns into a figure of quality, where lower is better. It is
    not timed. Each row says whether ofwjax's figure is the same as the peer's, within `tolerance`.
    """

    name: str
    units: int  # rounds, calls, frames or ratings: times are for one of these
    ours: Callable[[], float]
    peers: dict[str, Callable[[], float]] = field(default_factory=dict)
    dtype: str = "float32"
    tolerance: float = 0.01
    input_bytes: int = 0  # of one unit's data, which any implementation must read from memory
    repeats: int = 5
    score: Callable[..., float] = float
    measure: str = ""  # the name of the figure of quality
    trivial: float = np.nan  # that figure, for an answer that takes no learning


def seconds(job):
    start = time.perf_counter()
    answer = jax.block_until_ready(job())
    return time.perf_counter() - start, answer


def peak_megabytes(job):
    """How far the process's memory, and an accelerator's, rises while `job` runs."""
    process, device, done = psutil.Process(), jax.devices()[0], threading.Event()

    def in_use():
        return process.memory_info().rss + (device.memory_stats() or {}).get("bytes_in_use", 0)

    readings = [in_use()]

    def watch():
        while not done.wait(0.002):
            readings.append(in_use())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        outcome = seconds(job)
    finally:
        done.set()
        watcher.join()
    return outcome, (max(readings) - readings[0]) / 2**20


def memory_bandwidth():
    """Bytes a second, read plus written, of the fastest in-place pass over 256 MB on the device."""
    scale = jax.jit(lambda x: x * 1.0001, donate_argnums=0)
    x, best = jax.numpy.ones(2**26, "float32"), np.inf
    for _ in range(10):
        start = time.perf_counter()
        x = scale(x).block_until_ready()
        best = min(best, time.perf_counter() - start)
    return 2 * x.nbytes / best


def measure(case, bandwidth, quick=False):
    """One row for each peer. Contestants take turns, and each keeps its best time."""
    (first, answer), megabytes = peak_megabytes(case.ours)
    quality, qualities = case.score(answer), {}
    ours, peers = np.inf, dict.fromkeys(case.peers, np.inf)
    for turn in range(1 if quick else case.repeats):
        ours = min(ours, seconds(case.ours)[0], seconds(case.ours)[0] if first < 3 else np.inf)
        for name, peer in case.peers.items():
            if turn >= 2 and peers[name] > 1.5:
                continue
            for threads in (1, 2):
                with threadpool_limits(threads):
                    elapsed, answer = seconds(peer)
                peers[name] = min(peers[name], elapsed)
            if not turn:
                qualities[name] = case.score(answer)
        time.sleep(0.15)  # BLAS threads spin for a while after their last job
    share = case.input_bytes * case.units / ours / bandwidth
    shared = {
        "case": case.name,
        "dtype": case.dtype,
        "ofwjax_us": 1e6 * ours / case.units,
        "measure": case.measure,
        "quality": quality,
        "trivial": case.trivial,
        "compile_s": max(first - ours, 0),
        "peak_mb": megabytes,
        "bandwidth": share if case.input_bytes >= LARGE else np.nan,
    }
    rows = []
    for name, elapsed in peers.items():
        theirs = qualities[name]
        excess = (quality - theirs) / max(abs(theirs), 1e-30)
        verdict = "same" if abs(excess) <= case.tolerance else "worse" if excess > 0 else "better"
        peer = {"peer": name, "peer_us": 1e6 * elapsed / case.units, "peer_quality": theirs}
        rows.append(shared | peer | {"ratio": elapsed / ours, "our_quality_is": verdict})
    return rows or [shared]
