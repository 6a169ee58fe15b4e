"""The benchmarks' tables and chart."""

import re

import numpy as np
from matplotlib.figure import Figure

from examples.paper.common import markdown

# A loop in Python spends most of a round this short on its own overhead.
INTERPRETED, OVERHEAD_US = "NumPy|SciPy|copt", 50


def figure(value):
    return "" if np.isnan(value) else f"{float(f'{value:.3g}'):,.12g}"


def times(ratio):
    digits = 3 if 0.995 < ratio < 1.1 else 2
    return f"{float(f'{ratio:.{digits}g}'):,g}x"


def line(rows):
    """One case, for the terminal."""
    first = rows[0]
    peers = ", ".join(
        f"{figure(row['ratio'])}x {row['peer']} (quality {row['our_quality_is']})"
        for row in rows
        if "peer" in row
    )
    return f"{first['case']} [{first['dtype']}]: {figure(first['ofwjax_us'])} us; {peers}"


def best_alternative(rows):
    """The fastest peer whose answer is as good as ofwjax's, or else that with the best answer."""
    as_good = rows[rows.our_quality_is != "better"]
    if as_good.empty:
        as_good = rows[rows.peer_quality <= 1.01 * rows.peer_quality.min()]
    return as_good.loc[as_good.peer_us.idxmin()]


def job_row(name, rows):
    best = best_alternative(rows)
    return {
        "Job": name,
        "Measure": best.measure,
        "Trivial": figure(best.trivial),
        "ofwjax": figure(best.quality),
        "Seconds": figure(best.ofwjax_us / 1e6),
        "Compile, s": f"{best.compile_s:.1f}",
        "Best alternative": best.peer,
        "Its answer": figure(best.peer_quality),
        "Its seconds": figure(best.peer_us / 1e6),
        "Speed": times(best.ratio),
        "Other peers": "; ".join(
            f"{row.peer} {times(row.ratio)} ({figure(row.peer_quality)})"
            for row in rows[rows.peer != best.peer].itertuples()
        ),
    }


def part_row(name, rows):
    best, *others = rows.sort_values("ratio").itertuples()
    timed = not np.isnan(best.ratio)
    overhead = timed and re.search(INTERPRETED, best.peer) and best.peer_us < OVERHEAD_US
    return {
        "Case": name + (", float64" if best.dtype == "float64" else ""),
        "ofwjax, µs": figure(best.ofwjax_us),
        "Fastest peer": best.peer + (", an interpreted loop" if overhead else "") if timed else "",
        "Speed": times(best.ratio) if timed else "",
        "Our answer": best.our_quality_is if timed else "",
        "Other peers": "; ".join(f"{row.peer} {times(row.ratio)}" for row in others),
        "Compile, s": f"{best.compile_s:.1f}",
        "Peak MB": f"{best.peak_mb:.0f}",
        "Bandwidth": "" if np.isnan(best.bandwidth) else f"{best.bandwidth:.0%}",
    }


def section(suite, table):
    row = job_row if suite == "jobs" else part_row
    rows = [row(name, peers) for (name, _), peers in table.groupby(["case", "dtype"], sort=False)]
    used = [key for key in rows[0] if any(row[key] for row in rows)]
    return f"### {suite.capitalize()}\n\n{markdown([{k: row[k] for k in used} for row in rows])}\n"


def chart(jobs, machine):
    """Each job's speed and answer, beside those of its best alternative."""
    best = [best_alternative(rows) for _, rows in jobs.groupby("case", sort=False)]
    labels = [f"{row.case}\nbeside {row.peer}" for row in best]
    picture = Figure(figsize=(11, 1.2 + 0.42 * len(best)), layout="constrained")
    panels = {
        "Their time over ours": np.array([row.ratio for row in best]),
        "Their error or loss over ours": np.array([row.peer_quality / row.quality for row in best]),
    }
    for axis, (title, ratios) in zip(
        picture.subplots(1, 2, sharey=True), panels.items(), strict=True
    ):
        colours = np.where(ratios >= 1, "tab:blue", "tab:orange")
        bars = axis.barh(labels, ratios - 1, left=1, color=colours)
        axis.bar_label(bars, list(map(times, ratios)), padding=3, size=8)
        axis.axvline(1, color="black", linewidth=0.8)
        limits = ratios.min(initial=1) / 5, 3 * ratios.max(initial=1)
        axis.set(xscale="log", xlim=limits, ylim=(len(best) - 0.4, -0.6), title=title)
        axis.tick_params(labelsize=8)
    picture.suptitle(f"Blue favours ofwjax. {machine}", size=9)
    return picture


def write(table, machine, folder):
    table = table.reindex(columns=table.columns.union(["ratio"], sort=False))
    folder.mkdir(parents=True, exist_ok=True)
    table.to_csv(folder / "results.csv", index=False)
    sections = [section(*suite) for suite in table.groupby("suite", sort=False)]
    (folder / "results.md").write_text("\n".join([machine + "\n", *sections]), encoding="utf-8")
    if not (jobs := table[table.suite == "jobs"]).empty:
        chart(jobs, machine).savefig(folder / "jobs.png", dpi=100)
