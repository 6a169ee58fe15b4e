"""Flax NNX, Linen and Equinox, as their own manuals write a training loop."""

from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import ofwjax
from ofwjax import layers, sets

pytestmark = pytest.mark.usefixtures("standard_promotion")
TOKENS = np.arange(12) % 5
SCION = ofwjax.scion(horizon=20, inputs=("embed",), outputs=("head",))


def cross_entropy(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, (TOKENS + 1) % 5).mean()


def readings(params):
    """How each matrix is read, by its path."""
    layouts = [layer.layout for layer in SCION.update.args[0].domain.layers(params)]
    return {a.path: a.axes.sizes(a.shape) for a in layouts if a.axes}


def constrained(params):
    domains = layers.balls_around(
        params, where=lambda path, _: path.startswith("head/") and "bias" not in path
    )
    return layers.constrain(domains, partial(ofwjax.ofw, step_size=0.1), optax.adam(0.03))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(5, 8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, use_bias=False, decode=False, rngs=rngs)
        self.head = nnx.Linear(8, 5, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        return self.head(x + self.attention(x))


def by_hand(params):
    return ofwjax.ofw(jax.tree.map(lambda _: sets.L2Ball(9.0), params), 0.02)


@pytest.mark.slow(every=3)
@pytest.mark.parametrize("make_opt", [constrained, lambda _: SCION, by_hand])
def test_nnx(make_opt):
    model = Nnx(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, make_opt(nnx.state(model, nnx.Param)), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        loss, gradient = nnx.value_and_grad(lambda model: cross_entropy(model(TOKENS)))(model)
        optimizer.update(model, gradient)
        return loss

    losses = [step(model, optimizer) for _ in range(20)]
    assert losses[-1] < losses[0] / 4
    if optimizer.tx is SCION:
        params = nnx.state(model, nnx.Param)
        for path, ball in layers.describe(SCION, params, optimizer.opt_state).items():
            assert ball.contains(dict(params.flat_state())[*path.split("/")][...])
        assert readings(params)["attention/query/kernel"] == (1, 8, 8)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadAttention(2)(nn.RMSNorm()(x))
        return x + nn.Dense(8, use_bias=False)(nn.Conv(4, (3,))(x)), None


class Linen(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        stack = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        x, _ = stack(name="blocks")(nn.Embed(5, 8, name="embed")(tokens), None)
        return nn.Dense(5, kernel_init=nn.initializers.zeros, name="head")(x)


def test_the_layouts_of_scanned_linen_layers():
    found = readings(jax.eval_shape(Linen().init, jax.random.key(0), TOKENS)["params"])
    attention = {
        f"MultiHeadAttention_0/{name}": (3, 8, 8) for name in ("query", "key", "value", "out")
    }
    stacked = attention | {"Conv_0": (3, 24, 4), "Dense_0": (3, 4, 8)}
    plain = {"embed/embedding": (1, 5, 8), "head/kernel": (1, 8, 5)}
    assert found == {f"blocks/{name}/kernel": sizes for name, sizes in stacked.items()} | plain


@pytest.mark.slow
def test_linen_with_a_zero_head_donation_and_orbax(tmp_path):
    @jax.jit(donate_argnums=(0, 1))
    def step(params, state):
        gradient = jax.grad(lambda p: cross_entropy(Linen().apply(p, TOKENS)))(params)
        updates, state = SCION.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    def finish(pair):
        for _ in range(10):
            pair = step(*pair)
        return pair

    params = jax.jit(Linen().init)(jax.random.key(0), TOKENS)
    halfway = finish((params, SCION.init(params)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", halfway)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", halfway)
    end = finish(halfway)
    jax.tree.map(np.testing.assert_array_equal, finish(restored), end)
    assert cross_entropy(Linen().apply(end[0], TOKENS)) < 0.2


class Equinox(eqx.Module):
    embed: eqx.nn.Embedding
    conv: eqx.nn.Conv1d
    stack: eqx.nn.MLP
    scales: eqx.nn.RMSNorm
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 6)
        self.embed = eqx.nn.Embedding(5, 8, key=keys[0])
        self.conv = eqx.nn.Conv1d(8, 6, 3, padding=1, key=keys[1])
        self.stack = eqx.filter_vmap(lambda key: eqx.nn.MLP(6, 6, 9, 1, key=key))(keys[2:5])
        self.scales = eqx.filter_vmap(lambda _: eqx.nn.RMSNorm(6, use_bias=False))(keys[2:5])
        self.head = eqx.nn.Linear(6, 5, key=keys[5])

    def __call__(self, tokens):
        x = self.conv(jax.vmap(self.embed)(tokens).T).T
        branch = eqx.filter_vmap(lambda mlp, norm: jax.vmap(lambda row: mlp(norm(row)))(x))
        return jax.vmap(self.head)(x + branch(self.stack, self.scales).mean(0))


def test_the_layouts_of_equinox():
    model = eqx.filter_eval_shape(Equinox, jax.random.key(0))
    assert readings(eqx.filter(model, lambda x: isinstance(x, jax.ShapeDtypeStruct))) == {
        "embed/weight": (1, 5, 8),
        "conv/weight": (1, 24, 6),
        "stack/layers/0/weight": (3, 6, 9),
        "stack/layers/1/weight": (3, 9, 6),
        "head/weight": (1, 6, 5),
    }


@pytest.mark.slow
@pytest.mark.parametrize("make_opt", [lambda _: SCION, constrained])
def test_equinox(make_opt):
    model = Equinox(jax.random.key(0))
    opt = make_opt(eqx.filter(model, eqx.is_array))
    state = opt.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit(donate="all")
    def step(model, state):
        gradient = eqx.filter_grad(lambda model: cross_entropy(model(TOKENS)))(model)
        updates, state = opt.update(gradient, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state

    for _ in range(20):
        model, state = step(model, state)
    assert cross_entropy(model(TOKENS)) < 0.3
