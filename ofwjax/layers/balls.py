"""Scion's domain: for each array of a network, a ball in the norm that suits its role."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ofwjax._tree import PyTree, Scalar, pytree_class, static, widen
from ofwjax.layers.layouts import Layout, matching, read_layouts
from ofwjax.methods.rates import Rate, rate_at
from ofwjax.sets import (
    EachMatrix,
    L2Ball,
    LinfBall,
    OracleInfo,
    Product,
    RowNormBall,
    Set,
    SpectralBall,
)
from ofwjax.sets.base import full_like


class Layer(NamedTuple):
    """An array's layout, its role, and its ball, whose radius is `scale` times the role's."""

    layout: Layout
    role: str
    unit_ball: Any
    scale: float

    def ball(self, radius: Scalar) -> Any:
        """Return the ball, for this radius of the role."""
        return jax.tree.map(lambda _: radius * self.scale, self.unit_ball)

    def norm(self, array: jax.Array) -> jax.Array:
        """Return the radius of the role at which the ball just holds the array."""
        return (self.unit_ball.norm(widen(array)) / self.scale).astype(jnp.float32)


def assign(layout: Layout, is_input: bool, is_output: bool, spectral: SpectralBall) -> Layer:
    """Return an array's role and ball. At radius 1, each changes its outputs by about unit RMS."""
    shape, axes = layout.shape, layout.axes
    if 0 in shape:
        return Layer(layout, "vector", LinfBall(), 1.0)
    if axes is None:
        if len(shape) < 2:
            return Layer(layout, "vector", L2Ball(), math.sqrt(math.prod(shape)))
        last = max((k for k, n in enumerate(shape) if n > 1), default=0)
        rows = EachMatrix(RowNormBall(), out_axis=last)
        return Layer(layout, "vector", rows, math.sqrt(shape[last]))
    _, fan_in, fan_out = axes.sizes(shape)
    is_table = layout.kind == "table" or (is_input and layout.kind == "matrix")
    if is_output:  # a table that is also the output layer is used transposed there
        return Layer(layout, "output", LinfBall(), 1 / (shape[-1] if is_table else fan_in))
    if is_table:
        return Layer(layout, "input", RowNormBall(), math.sqrt(shape[-1]))
    gain = math.sqrt(fan_out / fan_in)
    if is_input:  # dense features are not of unit RMS in every direction, as activations are
        return Layer(layout, "input", EachMatrix(spectral, *axes), max(gain, 1))
    return Layer(layout, "hidden", EachMatrix(spectral, *axes), gain)


class LayerBallsState(NamedTuple):
    """The round, and each leaf's `Layer.norm` at the start."""

    round: jax.Array
    initial_norms: jax.Array


@pytree_class
class LayerBalls(Set):
    """A product of balls, which are assigned when the params are seen. See `ofwjax.scion`.

    Attributes:
        radii: A number or a schedule for each role.
        spectral: The unit ball of a hidden layer.
        widened: The roles whose balls are widened, if need be, to hold the initial weights.
        inputs: Parts of the paths of the input layers.
        outputs: Parts of the paths of the output layers.
        axes: Parts of paths, each with the keywords of its `EachMatrix`, all as pairs.
    """

    radii: Mapping[str, Rate]
    spectral: SpectralBall
    widened: frozenset[str] = static()
    inputs: tuple[str, ...] = static()
    outputs: tuple[str, ...] = static()
    axes: tuple[tuple[str, tuple], ...] = static()

    def layers(self, x: PyTree) -> list[Layer]:
        """Each leaf's role and ball."""
        layouts = read_layouts(x, {name: dict(pairs) for name, pairs in self.axes})
        paths = [layout.path for layout in layouts]
        inputs = {path for name in self.inputs for path in matching(name, paths, "inputs")}
        outputs = {path for name in self.outputs for path in matching(name, paths, "outputs")}
        return [assign(a, a.path in inputs, a.path in outputs, self.spectral) for a in layouts]

    def balls(self, x: PyTree, state: LayerBallsState | None = None) -> list[Any]:
        """Each leaf's ball in the state's round. With no state, in round 0 and not widened."""
        count = jnp.int32(0) if state is None else state.round
        radii = {role: rate_at(radius, count, math.inf) for role, radius in self.radii.items()}

        def ball(index: int, layer: Layer) -> Any:
            radius = radii[layer.role].astype(jnp.float32)
            if state is not None and layer.role in self.widened:
                radius = jnp.maximum(radius, state.initial_norms[index])
            return layer.ball(radius)

        return [ball(index, layer) for index, layer in enumerate(self.layers(x))]

    def _bounded(self, x: PyTree) -> list[tuple[Layer, Any, jax.Array]]:
        """The leaves that must start inside their balls: those whose radius is a given number."""
        each = zip(self.layers(x), self.balls(x), jax.tree.leaves(x), strict=True)
        free = self.widened | {role for role, radius in self.radii.items() if callable(radius)}
        return [(layer, ball, leaf) for layer, ball, leaf in each if layer.role not in free]

    def contains(self, x: PyTree) -> jax.Array:
        inside = [ball.contains(leaf) for _, ball, leaf in self._bounded(x)]
        return jnp.stack([super().contains(x), *inside]).all()

    def explain_outside(self, x: PyTree) -> str:
        for layer, ball, leaf in self._bounded(x):
            if jnp.isfinite(leaf).all() and not ball.contains(leaf):
                return (
                    f"{layer.layout.path} needs a {layer.role} radius of {layer.norm(leaf):.4g}. "
                    "Raise that radius, or leave it out so that the ball holds the weights."
                )
        return "it is not finite. Start from finite weights."

    def start(self, like: PyTree) -> PyTree:
        return full_like(like, 0.0)

    def lmo(self, direction: PyTree) -> PyTree:
        vertices = Product(self.balls(direction)).lmo(jax.tree.leaves(direction))
        return jax.tree.unflatten(jax.tree.structure(direction), vertices)

    def init_oracle(self, params: PyTree) -> LayerBallsState:
        leaves = jax.tree.leaves(params)
        norms = list(map(Layer.norm, self.layers(params), leaves, strict=True)) if leaves else []
        return LayerBallsState(jnp.int32(0), jnp.array(norms, jnp.float32))

    def oracle(
        self, direction: PyTree, state: LayerBallsState
    ) -> tuple[PyTree, LayerBallsState, OracleInfo]:
        leaves, structure = jax.tree.flatten(direction)
        product = Product(self.balls(direction, state))
        vertices, _, info = product.oracle(leaves, [()] * len(leaves))
        info = info._replace(magnitude=jax.tree.unflatten(structure, info.magnitude))
        return jax.tree.unflatten(structure, vertices), state._replace(round=state.round + 1), info
