"""The regret benchmark's tables and picture."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmarks.report import figure
from benchmarks.tracking import problems, regret

NAMES = {
    "auto": "`ofw_auto`",
    "auto, one gradient": "`ofw_auto`, one gradient",
    "line search": "`ofw_line_search`",
    "theorem": "`ofw_inexact`, `horizon=T`",
    "best pair": "`ofw_inexact`, tuned",
    "best projected": "Projected descent, tuned",
    "Ader": "Ader",
    "tuned Ader": "Ader, tuned",
    "standing still": "Standing still",
}
CASE = regret.KEYS[:-1]


def markdown(table):
    def cell(value):
        return value if isinstance(value, str) else "" if np.isnan(value) else figure(value)

    rows = [[table.index.name or "", *table.columns], ["---", *["--:"] * table.shape[1]]]
    rows += [map(cell, row) for row in table.itertuples()]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def geometric_mean(table, by=None):
    logs = np.log(table)
    return np.exp(logs.mean() if by is None else logs.groupby(by, sort=False).mean())


def over(table, baseline):
    return table.div(table[baseline], axis=0)


def summary(table):
    """Each method against the best pair, and against Ader. A case is a mean over the seeds."""
    ratios = over(table, "best pair")
    exact, noisy = (geometric_mean(ratios.xs(g, level="gradients")) for g in problems.GRADIENTS)
    columns = {
        "Over the best pair": geometric_mean(ratios),
        "Exact gradients": exact,
        "Noisy gradients": noisy,
        "Worst case": geometric_mean(ratios, CASE).max(),
        "Worst single run": ratios.max(),
        "Over the best projected step": geometric_mean(over(table, "best projected")),
    }
    return pd.DataFrame(columns).loc[list(NAMES)].rename(NAMES).rename_axis("Method")


def breakdown(table):
    """`ofw_auto` over each rival, by each property of the problem."""
    rivals = ["best pair", "best projected", "tuned Ader", "standing still"]
    ratios = 1 / over(table, "auto")[rivals]
    rows = [geometric_mean(ratios, key).rename(lambda v, k=key: f"{k}: {v}") for key in CASE]
    rows.append(geometric_mean(ratios).to_frame("all").T)
    return pd.concat(rows).rename(columns=NAMES).rename_axis("`ofw_auto` over")


def losing_cases(table, rival, count):
    ratios = geometric_mean(over(table, rival)["auto"], CASE)
    worst = "; ".join(f"{', '.join(k)}: {v:.2f}" for k, v in ratios.nlargest(count).items())
    return f"{(ratios > 1).sum()} of {len(ratios)} cases are above 1. The highest: {worst}.\n"


def wide(table):
    """Each method's regret over the best pair's, by problem and kind of gradient."""
    ratios = geometric_mean(over(table, "best pair"), ["domain", "loss", "gradients"])
    ratios = ratios[["standing still", "best projected", "auto", "auto, oracle alone"]]
    names = NAMES | {"auto, oracle alone": "`ofw_auto`, oracle alone"}
    return ratios.set_axis(ratios.index.map(", ".join).rename("Over the best pair")).rename(
        columns=names
    )


def trade(table, costs):
    """Members, time and regret."""
    ratios = over(table, "best pair")
    names = NAMES | {str(k): f"`ofw_auto`, `members={k}`" for k in regret.MEMBERS}
    columns = {
        "µs a round": costs,
        "Rounds of `ofw_inexact`": costs / costs["best pair"],
        "Regret over the best pair": geometric_mean(ratios),
        "Worst case": geometric_mean(ratios, CASE).max(),
    }
    return pd.DataFrame(columns).loc[costs.index].rename(names).rename_axis("Method")


def picture(table):
    """A cell for each case: the regret of `ofw_auto` over each of two rivals tuned in hindsight."""
    canvas = Figure(figsize=(13, 5.6), layout="constrained")
    rivals = {"best pair": "the best (step_size, rho)", "best projected": "the best projected step"}
    for axis, (rival, title) in zip(
        canvas.subplots(1, 2, sharey=True), rivals.items(), strict=True
    ):
        ratios = geometric_mean(over(table, rival)["auto"], CASE)
        rows = ratios.index.droplevel(["drift", "gradients"]).unique()
        columns = [(drift, kind) for kind in problems.GRADIENTS for drift in problems.DRIFTS]
        cells = np.array([[ratios[row + column] for column in columns] for row in rows])
        axis.imshow(np.log2(cells), cmap="RdBu_r", vmin=-4, vmax=4, aspect="auto")
        for (i, j), value in np.ndenumerate(cells):
            colour = "black" if abs(np.log2(value)) < 2.5 else "white"
            axis.text(j, i, f"{value:.2f}", ha="center", va="center", size=9, color=colour)
        axis.axvline(len(problems.DRIFTS) - 0.5, color="black")
        axis.set_xticks(range(len(columns)), ["\n".join(column) for column in columns], size=9)
        axis.set_yticks(range(len(rows)), [", ".join(row) for row in rows])
        axis.set_title(f"over {title}: geometric mean {geometric_mean(ratios):.2f}")
    canvas.suptitle("Dynamic regret of ofw_auto (blue, below 1: ofw_auto wins)")
    return canvas


def write(path, sections):
    text = "\n".join(f"### {title}\n\n{body}" for title, body in sections.items())
    path.write_text(text, encoding="utf-8")
    print(text)


def write_regret(table, folder):
    sections = {
        "Summary": markdown(summary(table)),
        "By problem": markdown(breakdown(table)),
        "Against the best pair": losing_cases(table, "best pair", 5),
        "Against the best projected step": losing_cases(table, "best projected", 5),
    }
    write(folder / "regret.md", sections)
    picture(table).savefig(folder / "regret.png", dpi=90)


def write_wide(table, folder):
    write(folder / "wide.md", {"Larger problems": markdown(wide(table))})


def write_learning(table, folder):
    cells = table.rename(columns=NAMES).rename_axis("Problem").map("{:.3f}".format)
    write(folder / "learning.md", {"Prices and sparse features": markdown(cells)})


def write_timing(table, costs, races, folder):
    sections = {"Cost": markdown(trade(table, costs)), "Equal time": markdown(races)}
    write(folder / "timing.md", sections)
