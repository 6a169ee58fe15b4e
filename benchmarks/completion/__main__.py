"""Print the errors of each use of the low-rank learner, beside its rivals' and with it off."""

import argparse
from pathlib import Path

import pandas as pd

from benchmarks.completion import drift, gaps, ratings


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.completion", description=__doc__)
    parser.add_argument("--drift", action="store_true", help="track generated matrices")
    parser.add_argument("--tables", type=Path, nargs="+", default=[], help="CSV files of series")
    parser.add_argument("--ratings", type=Path, help="a ratings.csv of MovieLens")
    options = parser.parse_args()
    parts = [
        drift.errors() if options.drift else (),
        (row for path in options.tables for row in gaps.errors(path)),
        ratings.errors(options.ratings) if options.ratings else (),
    ]
    for rows in map(list, parts):
        if rows:
            print(
                pd.DataFrame(rows).to_string(index=False, float_format="{:.4g}".format), end="\n\n"
            )


if __name__ == "__main__":
    main()
