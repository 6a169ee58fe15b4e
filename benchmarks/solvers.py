"""The peers of `ofwjax.solve`, for the problems of `solve.py`. Each returns its final loss."""

import warnings
from functools import partial

import numpy as np
from scipy.optimize import brentq, linear_sum_assignment
from scipy.special import expit
from sklearn.linear_model import Lasso

from ofwjax import sets

TOLERANCE = 1e-7


def value_and_slopes(problem, scores):
    """The loss, and its derivative by the scores `matrix @ x`."""
    if problem.link == "squared":
        residual = scores - problem.data
        return np.vdot(residual, residual) / 2, residual
    margins = problem.data * scores
    return np.logaddexp(0, -margins).mean(), -problem.data * expit(-margins) / len(scores)


def best_vertex(problem, gradient):
    """The vertex's scores, which is all that the loop needs of it, and its value."""
    if isinstance(problem.domain, sets.Birkhoff):
        vertex, chosen = np.zeros_like(gradient), linear_sum_assignment(gradient)
        vertex[chosen] = 1
        return vertex.ravel(), gradient[chosen].sum()
    signed = isinstance(problem.domain, sets.L1Ball)
    index = np.abs(gradient).argmax() if signed else gradient.argmin()
    height = -problem.domain.radius * np.sign(gradient[index]) if signed else problem.domain.radius
    return height * problem.matrix[:, index], height * gradient[index]


def line_search(problem, scores, slopes, direction, longest):
    """The exact step on a squared loss, and Newton's on a logistic one."""
    if problem.link == "squared":
        curvature = direction @ direction
    else:
        chances = np.abs(slopes) * len(scores)
        curvature = (chances * (1 - chances)) @ direction**2 / len(scores)
    return min(-(slopes @ direction) / curvature, longest)


def blended_pairwise(problem):
    """The lazy blended pairwise method (Tsuji, Tanaka and Pokutta, 2022).

    It keeps each atom's scores, so that only a call of the oracle reads the whole matrix.
    """
    matrix, shape = problem.matrix, problem.data.shape
    flat = problem._replace(data=problem.data.ravel())
    scores = problem.start.ravel().copy() if matrix is None else matrix @ problem.start
    atoms, weights, count, estimate = np.empty((2048, len(scores))), np.zeros(2048), 1, np.inf
    atoms[0], weights[0] = scores, 1
    while True:
        slopes = (
            scores - flat.data if problem.link == "squared" else value_and_slopes(flat, scores)[1]
        )
        costs = atoms[:count] @ slopes
        toward, away = costs.argmin(), costs.argmax()
        if costs[away] - costs[toward] >= estimate:
            direction = atoms[toward] - atoms[away]
            step = line_search(flat, scores, slopes, direction, weights[away])
            weights[toward] += step
            weights[away] -= step
            if weights[away] <= 0:
                count -= 1
                atoms[away], weights[away] = atoms[count], weights[count]
        else:
            gradient = slopes.reshape(shape) if matrix is None else slopes @ matrix
            vertex, lowest = best_vertex(problem, gradient)
            if (gap := slopes @ scores - lowest) <= TOLERANCE:
                return value_and_slopes(flat, scores)[0]
            estimate = min(estimate, gap / 2)
            if lowest >= costs[toward] - gap / 100:  # it is no better than an atom that is kept
                continue
            direction = vertex - scores
            step = line_search(flat, scores, slopes, direction, 1.0)
            weights[:count] *= 1 - step
            atoms[count], weights[count] = vertex, step
            count += 1
        scores += step * direction


def copt_projected(problem):
    """copt's projected gradient method with backtracking, its quickest here by far."""
    with warnings.catch_warnings(action="ignore"):
        import copt

    kind = "L1Ball" if isinstance(problem.domain, sets.L1Ball) else "SimplexConstraint"
    constraint, last = getattr(copt.constraint, kind)(problem.domain.radius), {}

    def value_and_gradient(x):
        value, slopes = value_and_slopes(problem, problem.matrix @ x)
        last.update(x=x, value=value, gradient=slopes @ problem.matrix)
        return value, last["gradient"]

    def unfinished(_):
        gap = last["gradient"] @ last["x"] - best_vertex(problem, last["gradient"])[1]
        return bool(gap > TOLERANCE)

    copt.minimize_proximal_gradient(
        value_and_gradient,
        problem.start.copy(),
        constraint.prox,
        jac=True,
        tol=0,
        max_iter=100_000,
        callback=unfinished,
    )
    return last["value"]


def coordinate_descent(problem):
    """scikit-learn's lasso. The search for the penalty that matches the radius is not timed."""
    matrix, data = np.asfortranarray(problem.matrix), problem.data

    def weights(penalty, tolerance):
        return (
            Lasso(penalty, fit_intercept=False, copy_X=False, tol=tolerance).fit(matrix, data).coef_
        )

    largest = np.abs(data @ matrix).max() / len(data)
    excess = lambda penalty: np.abs(weights(penalty, 1e-12)).sum() - problem.domain.radius  # noqa: E731
    penalty = brentq(excess, largest / 100, largest, xtol=1e-16)
    # Its tolerance is on the duality gap over the data's squared length.
    fit = partial(weights, penalty, TOLERANCE / (data @ data))
    return lambda: value_and_slopes(problem, matrix @ fit())[0]


def clarabel(problem):
    """Clarabel through CVXPY, which keeps the conic form from the first call."""
    import cvxpy as cp

    x = cp.Variable(problem.start.shape)
    scores = x if problem.matrix is None else problem.matrix @ x
    if problem.link == "squared":
        objective = cp.sum_squares(scores - problem.data) / 2
    else:
        objective = cp.mean(cp.logistic(-cp.multiply(problem.data, scores)))
    if isinstance(problem.domain, sets.L1Ball):
        constraints = [cp.norm1(x) <= problem.domain.radius]
    else:
        constraints = [x >= 0, *(cp.sum(x, axis) == 1 for axis in range(x.ndim))]
    program = cp.Problem(cp.Minimize(objective), constraints)
    return lambda: program.solve(cp.CLARABEL, tol_gap_abs=TOLERANCE)
