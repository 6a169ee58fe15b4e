"""`LowRank` params with a loss of the user's own, and a sparse stream."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.special import expit

import ofwjax
from benchmarks.completion.paper import skewed_entries
from benchmarks.harness import Case
from ofwjax import sets


def oja(samples, rate):
    """Oja's rule. Like the learner's, its loss is the variance that it fails to capture."""
    vector = np.full(samples.shape[2], samples.shape[2] ** -0.5, samples.dtype)
    captured = np.empty(len(samples))
    for t, batch in enumerate(samples):
        scores = batch @ vector
        captured[t] = scores @ scores / len(batch)
        vector += np.float32(rate / len(batch)) * (scores @ batch)
        vector /= np.linalg.norm(vector)
    return captured


def pca(method, batch, size=3000, rounds=400):
    """A leading direction that turns slowly. Quality is the share of its variance that is lost."""
    rng = np.random.default_rng(0)
    angles = np.linspace(0, 0.5, rounds)[:, None]
    first, last = np.linalg.qr(rng.normal(size=(size, 2)))[0].T
    leading = np.float32(np.cos(angles) * first + np.sin(angles) * last)
    samples = rng.standard_normal((rounds, batch, size), "float32")
    samples += 10 * rng.standard_normal((rounds, batch, 1), "float32") * leading[:, None]
    best = np.sum(np.vecdot(samples, leading[:, None]) ** 2) / batch
    rate = max(np.geomspace(1e-4, 1, 13), key=lambda rate: oja(samples, rate).sum())

    domain, stream = sets.Spectraplex(), jnp.asarray(samples)
    start = domain.start(ofwjax.LowRank.zeros((size, size), 16))
    loss_fn = lambda x, batch: -jnp.sum((batch @ x) * batch) / len(batch)  # noqa: E731
    opt = getattr(ofwjax, method)(domain, horizon=rounds)

    def ours():
        return 1 + ofwjax.run(opt, loss_fn, start, stream).losses.sum() / best

    rivals = {"Oja's rule at its best rate": lambda: 1 - oja(samples, rate).sum() / best}
    return Case(f"{method}, PCA, d = {size:,}, batch {batch}", rounds, ours, rivals, repeats=3)


def one_bit(method, shape=(200_000, 100_000), rounds=64, batch=20_000):
    """Quality is the mean log loss, which is 0.693 for standing still."""
    rows, cols, values, radius = skewed_entries(shape, rounds, batch)
    stream = rows, cols, np.where(values > 2.5, np.float32(1), np.float32(-1))
    opt = getattr(ofwjax, method)(sets.NuclearBall(radius / 10), horizon=rounds)

    def loss_fn(x, batch):
        return jax.nn.softplus(-batch[2] * x[batch[0], batch[1]]).mean()

    def ours():
        return ofwjax.run(opt, loss_fn, ofwjax.LowRank.zeros(shape, 16), stream).losses.mean()

    name = f"{method}, one-bit completion, {shape[0]:,} x {shape[1]:,}, batch {batch:,}"
    return Case(name, rounds, ours, repeats=1)


def scipy_logistic(batches, radius, step_size):
    """The weights are scaled lazily, and the oracle reads only the columns that a batch has."""
    weights, scale, total = np.zeros(batches[0][0].shape[1], np.float32), 1.0, 0.0
    for features, signs in batches:
        margins = signs * np.float32(scale) * (features @ weights)
        total += np.logaddexp(0, -margins).mean()
        gradient = (-signs * expit(-margins)) @ features
        index = features.indices[np.abs(gradient[features.indices]).argmax()]
        scale *= 1 - step_size
        weights[index] -= step_size * radius * np.sign(gradient[index]) / scale
    return total


def sparse_logistic(size=262_144, rounds=1000, batch=100, entries=50):
    rng = np.random.default_rng(0)
    columns = rng.zipf(1.2, rounds * batch * entries) % size
    bounds, values = (
        np.arange(0, columns.size + 1, entries),
        rng.standard_normal(columns.size, "f4"),
    )
    features = sparse.csr_array((values, columns, bounds), (rounds * batch, size))
    features.sum_duplicates()
    signs = np.sign(features[:, :20] @ rng.standard_normal(20, "f4"))
    batches = [(features[i : i + batch], signs[i : i + batch]) for i in range(0, len(signs), batch)]
    loss_fn = lambda w, batch: jax.nn.softplus(-batch[1] * (batch[0] @ w)).mean()  # noqa: E731
    opt = ofwjax.ofw(sets.L1Ball(5.0), 0.01)

    def ours():
        return ofwjax.run_stream(opt, loss_fn, jnp.zeros(size), batches).losses.sum()

    rivals = {"SciPy": partial(scipy_logistic, batches, 5.0, 0.01)}
    return Case(f"run_stream, logistic, CSR, n = {size:,}", rounds, ours, rivals, repeats=3)


def cases(options):
    if options.quick:
        yield from (pca("ofw", 16, 300, 40), one_bit("ofw", (900, 700), 8, 500))
        yield sparse_logistic(4096, 20)
        return
    yield from (pca("ofw", 16), pca("ofw_inexact", 16), pca("ofw", 64), pca("ofw_inexact", 64))
    yield from map(one_bit, ("ofw", "ofw_inexact"))
    yield sparse_logistic()
