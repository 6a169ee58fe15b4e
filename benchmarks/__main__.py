"""Run the benchmarks, and write their tables and chart."""

import argparse
import importlib
import os
import platform
import re
from pathlib import Path

# These overrides slow a current NumPy, and the peers must be at their best.
for name in [name for name in os.environ if name.startswith("OPENBLAS_")]:
    del os.environ[name]

import jax  # noqa: E402
import pandas as pd  # noqa: E402

from benchmarks import harness, report  # noqa: E402

SUITES = ["jobs", "horizons", "interfaces", "structured", "calls", "oracles", "adaptive"]
SUITES += ["regret", "solve", "sweeps", "completion", "video", "training"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--quick", action="store_true", help="a few small cases, timed once")
    parser.add_argument("--match", default="", help="only cases whose name matches this pattern")
    parser.add_argument("--data", type=Path, help="a folder of the real data sets")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")

    bandwidth = harness.memory_bandwidth()
    machine = (
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {bandwidth / 1e9:.0f} GB/s; "
        f"Python {platform.python_version()}, jax {jax.__version__}"
    )
    print(machine)
    rows = []
    for suite in options.suites or SUITES:
        for case in importlib.import_module(f"benchmarks.{suite}").cases(options):
            if re.search(options.match, case.name):
                with jax.enable_x64(case.dtype == "float64"):
                    measured = harness.measure(case, bandwidth, options.quick)
                rows += [{"suite": suite} | row for row in measured]
                print(report.line(measured), flush=True)
        if rows:  # so that a run that is interrupted keeps the suites that it finished
            report.write(pd.DataFrame(rows), machine, options.out)
    if not rows:
        parser.error(f"no case matches {options.match!r}")
    print(f"Wrote the results to {options.out}")


if __name__ == "__main__":
    main()
