"""Redo the experiments of "Projection Free Dynamic Online Learning" (Kalhan et al., ICASSP 2020).

    python -m examples.paper --highway highway/input

The video "highway" is published at changedetection.net; without it, that experiment is left out.
"""

import argparse
import functools
import io
import os
import platform
import re
import time
from pathlib import Path

import jax
from PIL import Image
from tqdm import tqdm

from examples.paper import completion, growth, highway, mokhtari, tracking
from examples.paper.common import markdown

EXPERIMENTS = {
    "completion": completion.experiment,
    "growth": growth.experiment,
    "highway": highway.experiment,
    "mokhtari": mokhtari.experiment,
    "tracking": tracking.experiment,
}


def save(figure, path):
    """As a PNG with a palette, which is a third of the size."""
    buffer = io.BytesIO()
    figure.savefig(buffer, dpi=90)
    Image.open(buffer).convert("RGB").quantize(64).save(path, optimize=True)


def replace_table(page, name, table):
    """Put the table between `<!-- name -->` and the next `<!-- end -->` of a Markdown page."""
    pattern = rf"(<!-- {name} -->\n).*?(<!-- end -->)"
    text, found = re.subn(pattern, lambda m: f"{m[1]}{table}\n{m[2]}", page.read_text(), flags=re.S)
    if not found:
        raise ValueError(f"{page} has no lines <!-- {name} --> and <!-- end --> for that table.")
    page.write_text(text)


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m examples.paper", description=__doc__.split("\n")[0])
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(EXPERIMENTS)}; by default all")
    parser.add_argument("--highway", type=Path, help="the folder of the video's frames")
    parser.add_argument("--out", type=Path, default=Path("paper-results"), help="for the figures")
    parser.add_argument("--page", type=Path, help="a page to put the tables in, not OUT/tables.md")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(EXPERIMENTS):
        parser.error(f"no such experiment: {', '.join(sorted(unknown))}")
    jobs = {name: EXPERIMENTS[name] for name in options.names or EXPERIMENTS}
    if "highway" in jobs and options.highway:
        folder = (
            options.highway / "input" if (options.highway / "input").is_dir() else options.highway
        )
        try:
            jobs["highway"] = functools.partial(jobs["highway"], highway.load(folder))
        except (OSError, ValueError) as error:
            parser.error(f"cannot read the frames in {folder}: {error}")
    elif jobs.pop("highway", None):
        print("Leaving out the video: give --highway the folder of its frames.")

    options.out.mkdir(parents=True, exist_ok=True)
    began, tables = time.perf_counter(), {}
    for name, job in (progress := tqdm(jobs.items(), unit="experiment")):
        progress.set_description(name)
        rows, figure = job()
        save(figure, options.out / f"paper-{name}.png")
        tables[name] = markdown(rows)
        progress.write(f"\n{name}\n{tables[name]}")
    if not options.names:
        tables["machine"] = (
            f"Measured on {jax.devices()[0].device_kind} ({platform.machine()}, {os.cpu_count()} "
            f"cores) with jax {jax.__version__}. The whole run took "
            f"{time.perf_counter() - began:.0f} s, compilation included."
        )
    if options.page:
        for name, table in tables.items():
            replace_table(options.page, name, table)
    else:
        sections = (f"## {name}\n\n{table}\n" for name, table in tables.items())
        (options.out / "tables.md").write_text("\n".join(sections))
    print(
        f"Saved the figures in {options.out}, and the tables in {options.page or 'tables.md there'}"
    )


if __name__ == "__main__":
    main()
