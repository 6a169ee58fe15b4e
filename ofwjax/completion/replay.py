"""Refit the rating model to all the ratings in memory.

Ratings are standardised. A rating is modelled as

    item offset + <the user's taste, (1, item offset, item popularity)> + low-rank residual

The first two are ridge estimates, kept as sums so that a batch can add to them at once. The
residual is the low-rank learner's.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ofwjax._scan import scan
from ofwjax.completion import learner
from ofwjax.completion.observed import BLOCK, Scattered
from ofwjax.linalg.factors import Factors, add, take

RANK = 16

# Ridges, each in ratings' worth of evidence for zero.
_ITEM_RIDGE = 4.0
_TASTE_RIDGE = (4.0, 40.0, 60.0)
_NOISE_RIDGE = 10.0
_FACTOR_RIDGE = 20.0

_SWEEPS = 3


class Memory(NamedTuple):
    """The latest ratings, in arrays of shape (blocks, BLOCK)."""

    users: jax.Array
    items: jax.Array
    ratings: jax.Array


class Latent(NamedTuple):
    """One side's factors, and the sums that regress its residuals on the other side's."""

    factors: jax.Array
    products: jax.Array
    squares: jax.Array

    def learn(
        self, index: jax.Array, other: jax.Array, residual: jax.Array, live: jax.Array
    ) -> Latent:
        products = add(self.products, index, residual[:, None] * other)
        return Latent(self.factors, products, add(self.squares, index, live[:, None] * other**2))

    def refitted(self, index: jax.Array, other: jax.Array, ridge: jax.Array) -> jax.Array:
        """The residual that these rows' own ratings predict, the very latest included."""
        return (take(self.products, index) / (take(self.squares, index) + ridge) * other).sum(-1)


class Users(NamedTuple):
    gram: jax.Array  # of the items' traits; gram[:, 0, 0] counts the ratings
    moments: jax.Array
    errors: jax.Array  # the sum of squared residuals
    latent: Latent


class Items(NamedTuple):
    counts: jax.Array
    weights: jax.Array
    sums: jax.Array
    latent: Latent


class Fit(NamedTuple):
    """Everything that a replay estimates afresh."""

    users: Users
    items: Items
    mean: jax.Array
    scale: jax.Array
    noise: jax.Array  # the residuals' variance
    usual_popularity: jax.Array
    popularity_effect: jax.Array
    ridges: jax.Array  # for the users' and the items' `refitted`
    radius: jax.Array

    def standardised(self, ratings: jax.Array) -> jax.Array:
        return jnp.clip((ratings - self.mean) / self.scale, -8, 8)

    def traits(self, items: jax.Array) -> jax.Array:
        """Each item's (1, offset, popularity). Popularity gives the offset its prior."""
        popularity = jnp.log1p(take(self.items.counts, items)) - self.usual_popularity
        offset = take(self.items.sums, items) / (take(self.items.weights, items) + _ITEM_RIDGE)
        offset += self.popularity_effect * popularity
        return jnp.stack([jnp.ones_like(offset), offset, popularity], -1)

    def tastes(self, users: jax.Array) -> jax.Array:
        """Each user's response to the three traits, by Cramer's rule."""
        ridge = jnp.diag(jnp.float32(_TASTE_RIDGE))
        a, b, c = jnp.unstack(take(self.users.gram, users) + ridge[None], axis=-2)
        adjugate = jnp.stack([jnp.cross(b, c), jnp.cross(c, a), jnp.cross(a, b)], -2)
        x, y, z = jnp.unstack(adjugate * take(self.users.moments, users)[..., None, :], axis=-1)
        p, q, r = jnp.unstack(a * adjugate[..., 0, :], axis=-1)  # A short reduction is slow.
        return (x + y + z) / (p + q + r)[..., None]

    def reliability(self, users: jax.Array) -> jax.Array:
        """Each user's weight: the usual noise over their own."""
        counts, errors = take(self.users.gram, users)[..., 0, 0], take(self.users.errors, users)
        return (counts + _NOISE_RIDGE) / (errors / self.noise + _NOISE_RIDGE)


def learn_tastes(
    users: Users, index: jax.Array, traits: jax.Array, target: jax.Array, live: jax.Array
) -> Users:
    """Add ratings, standardised in `target`, to the users' regressions."""
    counted = live[:, None] * traits
    gram = add(users.gram, index, counted[:, :, None] * traits[:, None])
    moments = add(users.moments, index, counted * (target - traits[:, 1])[:, None])
    return users._replace(gram=gram, moments=moments)


def learn_offsets(items: Items, index: jax.Array, target: jax.Array, weight: jax.Array) -> Items:
    """Add ratings, less all that is not the item's own, to the items' offsets."""
    return items._replace(
        weights=add(items.weights, index, weight), sums=add(items.sums, index, weight * target)
    )


def learn_latent(
    fit: Fit, users: jax.Array, items: jax.Array, residual: jax.Array, live: jax.Array
) -> Fit:
    """Add residuals to both sides' regressions on the other's factors."""
    left, right = fit.users.latent, fit.items.latent
    return fit._replace(
        users=fit.users._replace(
            latent=left.learn(users, take(right.factors, items), residual, live)
        ),
        items=fit.items._replace(
            latent=right.learn(items, take(left.factors, users), residual, live)
        ),
    )


def replay(fit: Fit, memory: Memory, stored: jax.Array, low_rank: bool) -> Fit:
    """Make one pass of alternating least squares on the offsets, then fit the residual."""
    slots = jnp.arange(memory.users.size, dtype=jnp.int32).reshape(-1, BLOCK)
    live, shape = (
        (slots < stored).astype(jnp.float32),
        (len(fit.users.errors), len(fit.items.counts)),
    )
    data = Scattered(live, memory.users, memory.items, -(-stored // BLOCK), shape)
    counts, total = data.counts[1], data.size
    mean = (live * memory.ratings).sum() / total
    spread = jnp.sqrt(((live * (memory.ratings - mean)) ** 2).sum() / total)
    fit = fit._replace(
        items=fit.items._replace(counts=counts),
        mean=mean,
        scale=jnp.where(spread > 1e-5 * jnp.abs(mean), spread, jnp.maximum(jnp.abs(mean), 1)),
        usual_popularity=(counts * jnp.log1p(counts)).sum() / total,
    )
    fit, residual, weights = _refit_offsets(fit, data, fit.standardised(memory.ratings))
    return _refit_latent(fit, replace(data, weights=weights), live, residual) if low_rank else fit


def _refit_offsets(
    fit: Fit, data: Scattered, target: jax.Array
) -> tuple[Fit, jax.Array, jax.Array]:
    """Return the fit with new tastes and offsets, and each rating's residual and weight."""
    everyone, traits = jnp.arange(data.shape[0]), fit.traits(jnp.arange(data.shape[1]))

    def add_block(table: Users, block: tuple[jax.Array, ...]) -> tuple[Users, None]:
        users, items, live, target = block
        return learn_tastes(table, users, take(traits, items), target, live), None

    blank = fit.users._replace(gram=0 * fit.users.gram, moments=0 * fit.users.moments)
    users, _ = scan(add_block, blank, (data.rows, data.cols, data.weights, target), data.used)
    personal = data.entries(Factors(fit._replace(users=users).tastes(everyone), traits))
    residual = data.weights * (target - personal - data.spread(traits[:, 1], 1))
    errors = data.sums(residual**2, 0)
    fit = fit._replace(
        users=users._replace(errors=errors), noise=jnp.maximum(errors.sum() / data.size, 1e-3)
    )

    weight = data.weights * data.spread(fit.reliability(everyone), 0)
    weights, sums = data.sums(weight, 1), data.sums(weight * (target - personal), 1)
    # Regress the items' mean ratings on their popularity, trusting each as its offset is trusted.
    popularity, trust = traits[:, 2], 1 / (weights + _ITEM_RIDGE)
    centred = popularity - (trust * weights * popularity).sum() / (trust * weights).sum()
    effect = (trust * centred * sums).sum() / ((trust * weights * centred**2).sum() + 10)
    items = fit.items._replace(weights=weights, sums=sums - effect * popularity * weights)
    return fit._replace(items=items, popularity_effect=effect), residual, weight


def _refit_latent(fit: Fit, data: Scattered, live: jax.Array, residual: jax.Array) -> Fit:
    """Fit the factors to the residuals, and regress each side on the other's."""
    start = Factors(fit.users.latent.factors, fit.items.latent.factors)
    factors, _ = learner.refit(start, data, residual, data.size.astype(jnp.int32), _SWEEPS)
    # A row that has no rating yet waits for a newcomer, who must start from zero.
    factors = Factors(
        *(jnp.where(c[:, None] > 0, f, 0) for f, c in zip(factors, data.counts, strict=True))
    )
    users, items = (
        Latent(own, data.sums(residual, axis, other), data.sums(live, axis, other**2))
        for axis, (own, other) in enumerate([factors, factors[::-1]])
    )
    energies = jnp.stack([users.squares.sum(), items.squares.sum()]) / data.size
    sizes = [jnp.sqrt(side.squares.sum(0) / data.size) for side in (users, items)]
    return fit._replace(
        users=fit.users._replace(latent=users),
        items=fit.items._replace(latent=items),
        ridges=_FACTOR_RIDGE * fit.noise * energies + 1e-20,
        radius=(sizes[0] * sizes[1]).sum(),
    )
