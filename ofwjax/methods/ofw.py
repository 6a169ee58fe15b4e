"""The two algorithms of "Projection Free Dynamic Online Learning" (Kalhan et al., ICASSP 2020)."""

from typing import Any

import optax

from ofwjax._tree import Scalar
from ofwjax.methods.directions import Average, Gradient
from ofwjax.methods.kernel import frank_wolfe
from ofwjax.methods.rates import Rate, choose_rate
from ofwjax.sets import Domain


def ofw(
    domain: Domain, step_size: Rate | None = None, *, horizon: Scalar | None = None
) -> optax.GradientTransformationExtraArgs:
    """Online Frank-Wolfe, for exact gradients (Algorithm 1 of Kalhan et al., 2020).

        v = argmin over the domain of <g, v>
        x <- (1 - step_size) x + step_size v

    For smooth convex losses and `step_size = T**-0.5`, the dynamic regret over T rounds is
    O(sqrt(T) (1 + V_T + sqrt(D_T))), where V_T and D_T are the variations of the losses and of
    their gradients. Unlike the paper's, this step stays put when the gradient is zero.

    Args:
        domain: A set, or a pytree of sets for their product.
        step_size: A number in [0, 1], a traced value, or an optax schedule (counted from 0).
        horizon: The number of rounds T, to take the theorem's step size.

    Returns:
        An optax optimiser.

    >>> import jax.numpy as jnp
    >>> from ofwjax import sets
    >>> opt = ofw(sets.L1Ball(1.0), step_size=0.5)
    >>> x = jnp.zeros(2)
    >>> updates, state = opt.update(jnp.array([1.0, -2.0]), opt.init(x), x)
    >>> optax.apply_updates(x, updates)
    Array([0. , 0.5], dtype=float32)
    """
    return frank_wolfe(domain, Gradient(), choose_rate("step_size", step_size, horizon, -1 / 2))


def ofw_inexact(
    domain: Domain,
    step_size: Rate | None = None,
    rho: Rate | None = None,
    *,
    horizon: Scalar | None = None,
    dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Online Frank-Wolfe for noisy or partial gradients (Algorithm 2 of Kalhan et al., 2020).

        d <- (1 - rho) d + rho g,  from d = 0
        v = argmin over the domain of <d, v>
        x <- (1 - step_size) x + step_size v

    For smooth convex losses, unbiased gradients of bounded variance, `step_size = T**-0.5` and
    `rho = T**(-1/3)`, the expected dynamic regret is
    O(1 + T^(5/6) + sqrt(T) V_T + T^(5/6) sqrt(D_T)).

    Args:
        domain: A set, or a pytree of sets for their product.
        step_size: A number in [0, 1], a traced value, or an optax schedule (counted from 0).
        rho: The weight of the new gradient, in (0, 1], in the same forms.
        horizon: The number of rounds T, to take the theorem's value for whichever is not given.
        dtype: To save memory, the dtype in which d is stored. The state then holds nothing else of
            the params' size, so a step too small for their dtype is rounded at random.

    Returns:
        An optax optimiser.

    >>> import jax.numpy as jnp
    >>> from ofwjax import sets
    >>> opt = ofw_inexact(sets.Box(-1.0, 1.0), step_size=0.1, rho=0.5)
    >>> x = jnp.zeros(1)
    >>> _, state = opt.update(jnp.array([10.0]), opt.init(x), x)
    >>> optax.tree.get(state, "averaged_gradient")
    Array([5.], dtype=float32)
    """
    step_size = choose_rate("step_size", step_size, horizon, -1 / 2)
    average = Average(choose_rate("rho", rho, horizon, -1 / 3), dtype=dtype)
    return frank_wolfe(domain, average, step_size)
