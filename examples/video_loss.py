"""The video loss of Kalhan et al. over the nuclear ball, with exact and with sampled gradients.

    python examples/video_loss.py highway/input

The folder holds a video's frames as images; "highway" is published at changedetection.net. The
paper gives no radius and does not say how frames form its matrix. Here each grey frame is the
matrix, and the radius is half the nuclear norm of the loss's first unconstrained minimiser.
"""

import argparse
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import ofwjax
from ofwjax.background import media, paper
from ofwjax.background.paper import loss


def load(folder):
    return np.stack([Image.fromarray(f).convert("L") for f in media.open_clip(folder).frames])


def default_radius(frames):
    return float(paper.default_radius(frames[0]))


def learner(radius, rounds, fraction):
    """The optimiser and the options of `run`, for seeing this much of each gradient."""
    domain = ofwjax.sets.NuclearBall(radius)
    if fraction == 1:
        return ofwjax.ofw(domain, horizon=rounds), {}
    sampling = {"estimator": ofwjax.estimators.random_entries(fraction), "key": jax.random.key(0)}
    return ofwjax.ofw_inexact(domain, horizon=rounds), sampling


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, default=Path("video_loss.png"))
    arguments = parser.parse_args()

    frames = load(arguments.folder)
    stream, start = jnp.asarray(frames), jnp.zeros(frames.shape[1:])
    pictures = {"last frame": frames[-1]}
    for fraction in (1.0, 0.25):
        opt, options = learner(default_radius(frames), len(frames), fraction)
        ofwjax.run(opt, loss, start, stream, **options)  # compile
        began = time.perf_counter()
        result = ofwjax.run(opt, loss, start, stream, **options)
        rate = len(frames) / (time.perf_counter() - began)
        name = f"{fraction:.0%} of the gradient"
        print(f"{name}: cumulative loss {result.losses.sum():.5g}, {rate:,.0f} frames a second")
        pictures[name] = paper.BRIGHTEN * result.params

    figure = Figure(figsize=(12, 3.4), layout="constrained")
    for axis, (name, picture) in zip(figure.subplots(1, 3), pictures.items(), strict=True):
        axis.imshow(picture, cmap="gray", vmin=0, vmax=255)
        axis.set(title=name, xticks=[], yticks=[])
    figure.savefig(arguments.out)
    print(f"Saved {arguments.out}")


if __name__ == "__main__":
    main()
