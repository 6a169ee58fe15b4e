"""Several devices and processes need a fresh interpreter, so the checks are scripts."""

import os
import socket
import subprocess
import sys

import pytest

PROBLEM = """
import numpy as np, jax, jax.numpy as jnp, optax, ofwjax
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from ofwjax import sets
rng = np.random.default_rng(0)
loss_fn = lambda x, target: jnp.sum((x - target) ** 2)

def check_sweep(**options):
    stream, steps = rng.normal(size=(20, 4)), np.linspace(0.05, 0.9, 7)
    make_opt = lambda step_size: ofwjax.ofw(sets.L2Ball(), step_size)
    result = ofwjax.sweep(make_opt, loss_fn, np.zeros(4), stream, {"step_size": steps}, **options)
    x = np.zeros((7, 4))
    for target in stream:
        way = (target - x) / np.linalg.norm(target - x, axis=1, keepdims=True) - x
        x += steps[:, None] * way
    np.testing.assert_allclose(result.params, x, atol=1e-4)
"""

ONE_PROCESS = """
assert jax.device_count() == 4
check_sweep()
check_sweep(memory=1)

mesh = Mesh(np.array(jax.devices()), ("rows",))
stream = rng.normal(0.5, 1, size=(6, 64, 40)).astype("float32")
opt = ofwjax.ofw_inexact(sets.NuclearBall(9.0), 0.2, 0.5)
plain = ofwjax.run(opt, loss_fn, jnp.zeros((64, 40)), stream)
rows = NamedSharding(mesh, P("rows"))
start = jax.device_put(jnp.zeros((64, 40)), rows)
stream = jax.device_put(stream, NamedSharding(mesh, P(None, "rows")))
result = ofwjax.run(opt, loss_fn, start, stream)
np.testing.assert_allclose(result.params, plain.params, atol=1e-4)
state = opt.init(start)
averages = [optax.tree.get(s, "averaged_gradient") for s in (state, result.state)]
for matrix in result.params, *averages:
    assert matrix.sharding.is_equivalent_to(rows, 2), matrix.sharding
program = jax.jit(opt.update).lower(start, state, start).compile().as_text()
assert "all-reduce" in program and "f32[64,40]" not in program, "the matrix was gathered"
"""

SHARDED_NETWORK = """
from jax.sharding import AxisType
shapes = {"embed": (32, 16), "a": (16, 64), "b": (16, 64), "c": (4, 16, 16), "head": (16, 32)}
draw = lambda: {k: np.float32(rng.normal(0, 0.1, s)) for k, s in (shapes | {"bias": 16}).items()}
params, gradient = draw(), draw()
opt = ofwjax.scion(horizon=50, inputs="embed", outputs="head")
step = jax.jit(opt.update)
expected, _ = step(gradient, opt.init(params), params)
for kind in AxisType.Auto, AxisType.Explicit:
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind))
    put = lambda x: jax.device_put(x, NamedSharding(mesh, P(*("x", "y")[: x.ndim])))
    sharded, slope = jax.tree.map(put, (params, gradient))
    with jax.set_mesh(mesh):
        updates, state = step(slope, opt.init(sharded), sharded)
    for tree in updates, optax.tree.get(state, "averaged_gradient"):
        for name, x in sharded.items():
            assert tree[name].sharding.is_equivalent_to(x.sharding, x.ndim), (kind, name)
    for name in params:
        np.testing.assert_allclose(updates[name], expected[name], atol=1e-4)
"""

TWO_PROCESSES = """
import sys
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
assert (jax.device_count(), jax.local_device_count()) == (4, 2)
check_sweep(memory=1, checkpoint=sys.argv[3])
rng = np.random.default_rng(0)
check_sweep(checkpoint=sys.argv[3])
"""


def start(script, devices, *arguments):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", PROBLEM + script, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def finish(*processes):
    try:
        for process in processes:
            _, errors = process.communicate(timeout=180)
            assert process.returncode == 0, errors[-3000:]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
def test_sweeps_spread_and_matrices_stay_sharded_on_four_devices():
    finish(start(ONE_PROCESS, 4))


@pytest.mark.slow
def test_scion_keeps_a_network_sharded():
    finish(start(SHARDED_NETWORK, 4))


@pytest.mark.slow
def test_a_sweep_spreads_over_two_processes(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    finish(*(start(TWO_PROCESSES, 2, address, rank, tmp_path) for rank in range(2)))
