"""One call that tunes several methods on a problem, and gives their table and their figure."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ofwjax import plots
from ofwjax._tree import PyTree
from ofwjax.comparison.counting import Tally, counting
from ofwjax.estimators import LossFn
from ofwjax.methods.value_fn import parameters_of
from ofwjax.regret import Regret, dynamic, static
from ofwjax.runners.rounds import Generated
from ofwjax.runners.run import run
from ofwjax.runners.sweep import sweep
from ofwjax.sets import Domain, as_set

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

type MakeOpt = Callable[..., optax.GradientTransformation]
type Contestant = MakeOpt | tuple[MakeOpt, Mapping[Any, Any]]

BASELINE = "Standing still"


@dataclass(frozen=True)
class Comparison:
    """What `compare` found.

    Attributes:
        table: A row for each method, best first. `setting` is its best point of the grid, and
            `on_edge` says whether that is at an end of an axis, where a wider grid might do better.
            `regret` is the mean over the seeds of the middle of its interval, `width` that of the
            interval's width, and `spread` its standard deviation. `seconds` is the time of one
            compiled run. `oracle_calls` and `projections` are counted in another, untimed one.
        regrets: Each method's curves at that setting, with a leading axis of seeds.
    """

    table: pandas.DataFrame
    regrets: dict[str, Regret]

    def plot(self, title: str = "") -> Figure:
        """Draw the regret against the rounds and against time, and return the figure."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(10, 3.8), layout="constrained")
        by_round, by_time = figure.subplots(1, 2, sharey=True)
        for name, regret in self.regrets.items():
            line = plots.regret_curve(by_round, regret, label=name)
            plots.regret_against_time(by_time, regret, self.table.seconds[name], c=line.get_color())
        by_time.set(xscale="log", ylabel="")
        if all((regret.upper[:, -1] > 0).all() for regret in self.regrets.values()):
            by_round.set_yscale("log")
            by_round.set_ylim(bottom=self.table.regret.min() / 100)
        figure.legend(loc="outside right center")
        figure.suptitle(title)
        return figure


def compare(
    methods: Mapping[str, Contestant],
    loss_fn: LossFn,
    domain: Domain,
    params: PyTree,
    stream: PyTree,
    *,
    seeds: int | Iterable[int] = 1,
    regret: Literal["dynamic", "static"] = "dynamic",
    **options: Any,
) -> Comparison:
    """Tune each method on its own grid, and measure it at its best setting. It needs pandas.

    A setting is chosen in hindsight, by its total loss averaged over the seeds, so the comparison
    favours the methods with a grid. A row for standing still at the params is added.

    Args:
        methods: For each name, a function of the domain that returns an optimiser, such as
            `ofwjax.ofw_auto`; or such a function and a grid of its keywords, as `sweep` takes.
        loss_fn, domain, params, stream: As in `ofwjax.regret.dynamic`.
        seeds: Their number, or a list. Seed k gives `jax.random.key(k)` to a `Generated` stream and
            an estimator, and k to a method that takes `seed`.
        regret: Which regret to certify.
        options: `estimator`, `delay` and `hint`, as in `run`.

    >>> from ofwjax import ofw, sets
    >>> loss_fn = lambda x, target: jnp.sum((x - target) ** 2)
    >>> methods = {"OFW": (ofw, {"step_size": [0.001, 0.05, 0.9]})}
    >>> targets = jnp.full((200, 2), 0.4)
    >>> table = compare(methods, loss_fn, sets.L1Ball(), jnp.zeros(2), targets).table
    >>> table.setting.to_dict(), table.oracle_calls["OFW"].item()
    ({'OFW': {'step_size': 0.05}, 'Standing still': {}}, 200)
    """
    import pandas

    if regret not in ("dynamic", "static"):
        raise ValueError(f'regret must be "dynamic" or "static", got {regret!r}.')
    if unknown := options.keys() - {"estimator", "delay", "hint"}:
        raise TypeError(
            f"compare takes estimator, delay and hint as options, got {sorted(unknown)}."
        )
    seeds = list(range(seeds) if isinstance(seeds, int) else seeds)
    if not seeds:
        raise ValueError("compare needs at least one seed.")
    trial = _Trial(loss_fn, as_set(domain), params, stream, seeds, options)
    rows, losses = {}, []
    contestants = dict(methods)
    contestants.setdefault(BASELINE, _stand_still)
    for name, contestant in contestants.items():
        try:
            rows[name], curves = trial.measure(contestant)
        except Exception as error:
            error.add_note(f"That happened with the method {name!r}.")
            raise
        losses.append(curves)

    # All the methods share each seed's comparators, and on a stored stream so do all the seeds.
    certify, stacked = dynamic if regret == "dynamic" else static, jnp.stack(losses)
    arguments = loss_fn, domain, params, stream
    if isinstance(stream, Generated):
        each = [
            certify(stacked[:, k], *arguments, key=jax.random.key(s)) for k, s in enumerate(seeds)
        ]
        found = jax.tree.map(lambda *parts: jnp.stack(parts, 1), *each)
        found = found._replace(comparator_losses=found.comparator_losses.T)
    else:
        found = certify(stacked, *arguments)
    regrets = {
        name: found._replace(lower=found.lower[k], upper=found.upper[k], tight=found.tight[k])
        for k, name in enumerate(rows)
    }
    for name, (lower, upper, *_) in regrets.items():
        middles, widths = np.asarray(lower + upper)[:, -1] / 2, np.asarray(upper - lower)[:, -1]
        ends = {"regret": middles.mean(), "spread": middles.std(), "width": widths.mean()}
        rows[name] = ends | rows[name]
    return Comparison(pandas.DataFrame.from_dict(rows, "index").sort_values("regret"), regrets)


def _stand_still(domain: Domain) -> optax.GradientTransformation:
    return optax.set_to_zero()


@dataclass(frozen=True)
class _Trial:
    """The problem, on which each method is measured."""

    loss_fn: LossFn
    domain: Any
    params: PyTree
    stream: PyTree
    seeds: list[int]
    options: dict[str, Any]

    def measure(self, contestant: Contestant) -> tuple[dict[str, Any], jax.Array]:
        """Return a method's columns of the table, and its losses for each seed."""
        method, grid = (contestant, {}) if callable(contestant) else contestant
        if not callable(method) or not isinstance(grid, Mapping):
            raise TypeError(
                "Give a function of the domain, or such a function and a grid: "
                '(ofwjax.ofw, {"step_size": [0.01, 0.1]}).'
            )
        takes_seed = "seed" in parameters_of(method)

        def make_opt(seed: Any, domain: Any = self.domain, **setting: Any) -> Any:
            return method(domain, **setting, **({"seed": seed} if takes_seed else {}))

        problem = self.loss_fn, self.params, self.stream
        result = sweep(
            make_opt, *problem, {**grid, "seed": self.seeds}, iterates=False, **self.options
        )
        setting, tally = result.best(), Tally()

        def play(domain: Any) -> float:
            opt, key = make_opt(self.seeds[0], domain, **setting), jax.random.key(self.seeds[0])
            start = time.perf_counter()
            jax.block_until_ready(run(opt, *problem, key=key, **self.options))
            return time.perf_counter() - start

        seconds = min(play(self.domain) for _ in range(3))  # the first one compiles
        if method is not _stand_still:
            play(counting(self.domain, tally))
            jax.effects_barrier()
        row = {
            "seconds": seconds,
            "oracle_calls": tally.calls["oracle calls"],
            "projections": tally.calls["projections"],
            "setting": setting,
            "on_edge": any(
                len(values) > 2 and setting[name] in (values.min(), values.max())
                for name, values in result.grid.values.items()
                if name in setting and getattr(values, "ndim", 0) == 1
            ),
        }
        return row, result.best_result().losses
