"""Scion: Algorithm 2 with a norm ball for each layer of a network."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from ofwjax._context import default_platform
from ofwjax._tree import PyTree, Scalar
from ofwjax.layers.balls import LayerBalls, LayerBallsState
from ofwjax.methods.interface import method_of
from ofwjax.methods.ofw import ofw_inexact
from ofwjax.methods.rates import Rate, check_horizon, check_rate
from ofwjax.sets import SpectralBall

# The default radii are these times the square root of the horizon, and the default step size peaks
# at PEAK / horizon. So a round's move shrinks as one over that root, as in the theorem.
RADII = {"input": 0.5, "hidden": 1.0, "output": 3.5, "vector": 0.125}
PEAK = 1.5
WARM_UP, COOL_DOWN = 0.05, 0.5  # shares of the horizon


def scion(
    *,
    horizon: Scalar,
    inputs: str | Sequence[str] = (),
    outputs: str | Sequence[str] = (),
    step_size: Rate | None = None,
    rho: Rate = 0.2,
    radii: Mapping[str, Rate] | None = None,
    axes: Mapping[str, Mapping[str, Any]] | None = None,
    dtype: Any = "float32",
    spectral: SpectralBall | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Train a network by `ofw_inexact`, with a norm ball for each layer.

    | Role | Arrays | Its ball, at the role's radius r |
    |---|---|---|
    | hidden | Kernels | Spectral norm at most r sqrt(out / in) |
    | input | Embedding tables | Each embedding's RMS at most r |
    | input | Kernels named in `inputs` | Spectral norm at most r max(1, sqrt(out / in)) |
    | output | Matrices named in `outputs` | Each entry at most r / in |
    | vector | Biases and scales | RMS at most r |

    `ofwjax.layers.describe` shows the ball that each array gets. A network's loss is not convex,
    so the regret bound of `ofw_inexact` does not apply.

    The norms are those of Pethick et al., "Training Deep Learning Models with Norm-Constrained
    LMOs" (ICML 2025), <https://arxiv.org/abs/2502.07529>. The defaults are our own, and a
    convolution is scaled as the matrix that it applies to each patch.

    Args:
        horizon: The number of training steps.
        inputs: Names of the layers that read the data. A name matches a part of a leaf's path.
        outputs: Names of the layers that give the predictions.
        step_size: A number in [0, 1] or a schedule. By default it rises to 1.5 / horizon, stays
            there, and falls to nearly zero at the horizon.
        rho: The weight of the new gradient, as a number in (0, 1] or a schedule.
        radii: A number or a schedule for any of the four roles. A default radius grows as the root
            of the horizon, and is widened for an array whose initial weights need more.
        axes: For a name, the keywords of `sets.EachMatrix`, where the layout is not the usual one.
        dtype: That of the averaged gradient, which is the state's one copy of the params.
        spectral: The hidden layers' oracle, whose radius is ignored. By default it takes four
            Newton-Schulz steps, in bfloat16 on an accelerator.

    Returns:
        An optax optimiser.

    >>> params = {"embed": jnp.ones((5, 4)), "mix": jnp.eye(4), "head": jnp.zeros((4, 5))}
    >>> opt = scion(horizon=100, inputs="embed", outputs="head")
    >>> updates, state = opt.update(jax.tree.map(jnp.ones_like, params), opt.init(params), params)
    >>> bool((updates["head"] < 0).all())
    True
    """
    horizon, radii = check_horizon(horizon), radii or {}
    if not isinstance(radii, Mapping) or radii.keys() - RADII.keys():
        raise ValueError(f"radii must be a dict with keys among {list(RADII)}, got {radii!r}.")
    if spectral is None:
        spectral = SpectralBall(steps=4, dtype=None if default_platform() == "cpu" else "bfloat16")
    domain = LayerBalls(
        radii={role: radius * horizon**0.5 for role, radius in RADII.items()}
        | {role: check_rate(f"radii[{role!r}]", r, math.inf) for role, r in radii.items()},
        spectral=spectral,
        widened=frozenset(RADII.keys() - radii.keys()),
        inputs=_names(inputs),
        outputs=_names(outputs),
        axes=tuple((name, tuple(keywords.items())) for name, keywords in (axes or {}).items()),
    )
    step_size = trapezoid(horizon, PEAK / (horizon + PEAK)) if step_size is None else step_size
    return ofw_inexact(domain, step_size, rho, dtype=dtype)


def trapezoid(horizon: Scalar, peak: Scalar) -> optax.Schedule:
    """Return the schedule of `scion`'s step size, with this peak.

    It rises over the first 5% of the horizon, and falls over the second half. Past the horizon it
    keeps its last value.
    """
    return Partial(_trapezoid, check_horizon(horizon), peak)


def _trapezoid(horizon: Scalar, peak: Scalar, count: jax.Array) -> jax.Array:
    t = jnp.asarray(count, float)
    rising, falling = (t + 1) / WARM_UP, jnp.maximum(horizon - t, 1) / COOL_DOWN
    return peak * jnp.minimum(jnp.minimum(rising, falling) / horizon, 1)


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


class Description(dict[str, Any]):
    """The ball of each leaf, by its path. It prints as a table."""

    lines: list[tuple[str, ...]]

    def __repr__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.lines, strict=True)]
        padded = (map(str.ljust, line, widths, strict=True) for line in self.lines)
        return "\n".join("  ".join(cells).rstrip() for cells in padded)


def describe(opt: optax.GradientTransformation, params: PyTree, state: Any = None) -> Description:
    """Return the ball that `ofwjax.scion` gives each leaf, as a dict that prints as a table.

    Args:
        opt: What `ofwjax.scion` returned.
        params: The initial weights, or any like them if `state` is given.
        state: The optimiser's state, for the balls of a run that is under way.

    >>> params = {"embed": jnp.ones((5, 4)), "mix": jnp.eye(4), "head": jnp.zeros((4, 5))}
    >>> describe(scion(horizon=100, inputs="embed", outputs="head"), params)
    path   shape   role    set           radius  read as
    embed  (5, 4)  input   RowNormBall   ...
    """
    domain = getattr(method_of(opt), "domain", None)
    if not isinstance(domain, LayerBalls):
        raise TypeError("describe takes the optimiser that ofwjax.scion returns, unwrapped.")
    held = domain.init_oracle(params) if state is None else _state_of_balls(state)
    description = Description()
    description.lines = [("path", "shape", "role", "set", "radius", "read as")]
    for layer, ball in zip(domain.layers(params), domain.balls(params, held), strict=True):
        path, shape, _, axes = layer.layout
        count, fan_in, fan_out = axes.sizes(shape) if axes else (0, 0, 0)
        reading = f"{count} x " * (count > 1) + f"{fan_in} -> {fan_out}" if axes else ""
        name = type(getattr(ball, "domain", ball)).__name__
        description.lines.append(
            (path, str(shape), layer.role, name, f"{ball.radius:.4g}", reading)
        )
        description[path] = ball
    return description


def _state_of_balls(state: Any) -> LayerBallsState:
    return LayerBallsState(*jax.tree.leaves(optax.tree.get(state, "oracle_state")))
