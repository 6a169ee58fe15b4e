"""Measure the dynamic regret and the cost of ofw_auto and its rivals."""

import argparse
from pathlib import Path

import pandas as pd

from benchmarks.tracking import regret, report, timing

CONTESTANTS = {"baselines": regret.baselines, "adaptive": regret.adaptive, "members": regret.sizes}
PARTS = [*CONTESTANTS, "timing"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tracking", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(PARTS)}; the rest is read from --out"
    )
    parser.add_argument("--quick", action="store_true", help="few problems, and short ones")
    parser.add_argument("--data", type=Path, help="a folder with prices/*.npz")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results/tracking"))
    options = parser.parse_args()
    parts = options.parts or PARTS
    files = {name: options.out / f"{name}.csv" for name in CONTESTANTS}
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if missing := [name for name, file in files.items() if name not in parts and not file.exists()]:
        parser.error(f"{options.out} has no stored results; add the parts {' '.join(missing)}")
    if options.data and not any(options.data.glob("prices/*.npz")):
        parser.error(f"{options.data} has no prices/*.npz")

    options.out.mkdir(parents=True, exist_ok=True)
    for name, contestants in CONTESTANTS.items():
        if name in parts:
            regret.measure(contestants, options.quick, options.data).to_csv(files[name])
    stored = [pd.read_csv(file, index_col=regret.KEYS) for file in files.values()]
    if not all(part.index.equals(stored[0].index) for part in stored):
        parser.error("the stored parts differ in --quick or --data; run them all again")
    table = pd.concat(stored, axis=1)
    report.write_regret(table, options.out)
    if "timing" in parts:
        costs, races = timing.costs(options.quick), timing.races(options.quick)
        report.write_timing(table, costs, races, options.out)


if __name__ == "__main__":
    main()
