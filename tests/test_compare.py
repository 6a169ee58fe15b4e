import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ofwjax
from ofwjax import methods, sets

DOMAIN, START = sets.L2Ball(), jnp.zeros(3)
STREAM = ofwjax.Generated(lambda key, t: 0.3 + 0.1 * jax.random.uniform(key, (3,)), 60)


def squared(x, target):
    return jnp.sum((x - target) ** 2)


@pytest.mark.slow
def test_the_table_holds_each_methods_best_run():
    steps = [0.001, 0.05, 0.9]
    contestants = {
        "OFW": (ofwjax.ofw, {"step_size": steps}),
        "Projected": (methods.projected_descent, {"step_size": [0.001, 0.01, 0.1]}),
        "Meta-FW": lambda domain, seed: methods.meta_fw(domain, 4, seed=seed),
    }
    comparison = ofwjax.compare(contestants, squared, DOMAIN, START, STREAM, seeds=[3, 8])
    table = comparison.table

    def total(step):  # every target is feasible, so the regret is the loss
        runs = (
            ofwjax.run(ofwjax.ofw(DOMAIN, step), squared, START, STREAM, key=jax.random.key(s))
            for s in (3, 8)
        )
        return np.mean([run.losses.sum() for run in runs])

    assert table.setting["OFW"] == {"step_size": min(steps, key=total)}
    assert table.regret["OFW"] == pytest.approx(min(map(total, steps)), rel=0.01)
    assert table.regret["Standing still"] == pytest.approx(total(0.0), rel=0.01)
    assert table.oracle_calls.to_dict() == {
        "OFW": 60,
        "Projected": 0,
        "Meta-FW": 240,
        "Standing still": 0,
    }
    assert table.projections["Projected"] == 60
    assert table.on_edge["Projected"] and not table.on_edge["OFW"]
    assert [len(axis.lines) for axis in comparison.plot().axes] == [4, 4]


@pytest.mark.parametrize(
    ("contestant", "options", "message"),
    [
        (ofwjax.ofw(DOMAIN, 0.1), {}, "function of the domain"),
        (ofwjax.ofw_auto, {"regret": "interval"}, '"dynamic" or'),
        (ofwjax.ofw_auto, {"previous": True}, "estimator, delay and hint"),
        (ofwjax.ofw_auto, {"seeds": 0}, "at least one seed"),
    ],
)
def test_bad_arguments(contestant, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ofwjax.compare({"method": contestant}, squared, DOMAIN, START, STREAM, **options)


@pytest.mark.slow
@pytest.mark.parametrize("turn", range(2))  # The second reuses what the first has compiled.
def test_a_method_named_like_the_baseline_is_kept_and_counted(turn):
    contestants = {"Standing still": lambda domain: ofwjax.ofw(domain, 0.05)}
    table = ofwjax.compare(contestants, squared, DOMAIN, START, STREAM).table
    assert table.oracle_calls.to_dict() == {"Standing still": 60}
