import numpy as np
import pytest
from matplotlib.figure import Figure

from ofwjax import plots
from ofwjax.regret import Regret


def interval(lower, width=1.0):
    lower = np.asarray(lower, float)
    return Regret(lower, lower + width, True, None)


def heights(band):
    vertices = band.get_paths()[0].vertices
    last = vertices[vertices[:, 0] == vertices[:, 0].max(), 1]
    return last.min(), last.max()


@pytest.fixture
def axis():
    return Figure().subplots()


def test_a_curve_with_its_interval_its_seeds_and_its_bound(axis):
    line = plots.regret_curve(axis, interval([[0, 2], [2, 6]]), bound=[5, 9], label="OFW")
    np.testing.assert_array_equal(line.get_xydata(), [[1, 1.5], [2, 4.5]])
    assert [heights(band) for band in axis.collections] == [(4, 5), (2, 7)]
    assert axis.get_legend_handles_labels()[1] == ["OFW", "OFW: bound"]
    assert list(axis.lines[1].get_ydata()) == [5, 9]


def test_time_is_spread_evenly_or_given_by_round(axis):
    regret = interval([0, 1, 2, 3])
    assert list(plots.regret_against_time(axis, regret, 2.0).get_xdata()) == [0.5, 1, 1.5, 2]
    assert list(plots.regret_against_time(axis, regret, [1, 2, 4, 8]).get_xdata()) == [1, 2, 4, 8]


def test_a_long_curve_is_thinned_but_keeps_both_ends(axis):
    x, y = plots.regret_curve(axis, interval(np.arange(10**6), 2)).get_data()
    assert len(x) <= 2000 and [*x[:3], x[-1]] == [1, 2, 3, 10**6] and (x == y).all()


def test_bad_input(axis):
    with pytest.raises(TypeError, match="must come from"):
        plots.regret_curve(axis, np.ones(3))
    with pytest.raises(ValueError, match="nothing to draw"):
        plots.regret_curve(axis, interval([]))
    with pytest.raises(ValueError, match="bound must have"):
        plots.regret_curve(axis, interval([1, 2]), bound=[1])
    with pytest.raises(ValueError, match="cumulative"):
        plots.regret_against_time(axis, interval([1, 2]), [2, 1])
