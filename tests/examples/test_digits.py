import pytest

from examples import digits


@pytest.mark.slow
@pytest.mark.usefixtures("standard_promotion")
def test_the_constrained_network_is_within_two_points_of_adam():
    accuracies, shares = digits.compare(rounds=400)
    assert accuracies["Adam"] > 0.95
    assert accuracies["Frank-Wolfe"] >= accuracies["Adam"] - 0.02
    assert accuracies["Scion"] >= accuracies["Adam"] - 0.01
    assert len(shares) == 3 and max(shares.values()) <= 1 + 1e-5
