import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ofwjax
from ofwjax import estimators, sets

TARGETS = np.float32(np.random.default_rng(0).normal(0.3, 0.5, (12, 3)))
OPT = ofwjax.ofw_inexact(sets.L2Ball(), 0.2, 0.5)


def squared(x, target):
    return jnp.sum((x.astype(jnp.float32) - target) ** 2)


@pytest.mark.slow(every=3)
@pytest.mark.parametrize(
    ("opt", "start", "loss_fn", "options"),
    [
        (OPT, jnp.zeros(3, jnp.bfloat16), squared, {"estimator": estimators.random_entries(0.7)}),
        (ofwjax.ofw_auto(sets.L1Ball()), jnp.zeros(3), squared, {}),
        (
            ofwjax.ofw_inexact(sets.NuclearBall(), 0.2, 0.5),
            ofwjax.LowRank.zeros((3000, 9), 2),
            lambda x, target: squared(x[jnp.arange(3), jnp.arange(3)], target),
            {},
        ),
    ],
)
def test_updates_across_a_save_are_the_rounds_of_run(opt, start, loss_fn, options, tmp_path):
    options = options | {"key": jax.random.key(0)}
    first, second = (ofwjax.Learner(opt, loss_fn, start, **options) for _ in range(2))
    losses = [first.update(target) for target in TARGETS[:5]]
    first.save(tmp_path / "learner")
    second.load(tmp_path / "learner")
    losses += [second.update(target) for target in TARGETS[5:]]
    assert_allclose(losses, ofwjax.run(opt, loss_fn, start, TARGETS, **options).losses, rtol=1e-2)
    assert second.rounds == len(TARGETS)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_a_bad_observation_leaves_it_as_it_was(bad):
    learner = ofwjax.Learner(OPT, squared, jnp.zeros(3))
    learner.update(TARGETS[0])
    before = learner.params, learner.state, learner.rounds
    with pytest.raises(FloatingPointError, match="ignored it"):
        learner.update(np.float32([0, bad, 0]))
    jax.tree.map(assert_array_equal, (learner.params, learner.state, learner.rounds), before)
    assert np.isfinite(learner.update(TARGETS[1]))


def test_files_are_neither_replaced_nor_misread(tmp_path):
    path, learner = tmp_path / "learner", ofwjax.Learner(OPT, squared, jnp.full(3, 0.5))
    learner.save(path)
    with pytest.raises(FileExistsError):
        learner.save(path)
    others = {
        "another method": ofwjax.Learner(ofwjax.ofw(sets.L2Ball(), 0.2), squared, jnp.zeros(3)),
        "another shape": ofwjax.Learner(OPT, squared, jnp.zeros(4)),
        "outside": ofwjax.Learner(
            ofwjax.ofw_inexact(sets.L2Ball(0.1), 0.2, 0.5), squared, jnp.zeros(3)
        ),
    }
    for message, other in others.items():
        with pytest.raises(ValueError, match=message):
            other.load(path)
        assert not other.params.any()
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match="damaged"):
        learner.load(path)
