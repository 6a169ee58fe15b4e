"""Background extraction beside OpenCV.

`python -m benchmarks.video FOLDER...` prints the table of F-measures, for clips in the layout of
changedetection.net. `FOLDER:20` leaves a clip's first 20 frames unscored, and `--lamp` adds a
swinging, uneven light to each clip.
"""

import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import cv2
import jax
import numpy as np

from benchmarks.completion.ratings import command
from benchmarks.harness import Case
from ofwjax import background
from ofwjax.background import lighting, media
from ofwjax.background.truth import true_masks

# Without shadow detection, which is faster and scores higher, shadows count as motion.
SUBTRACTORS = {
    "MOG2": partial(cv2.createBackgroundSubtractorMOG2, detectShadows=False),
    "KNN": partial(cv2.createBackgroundSubtractorKNN, detectShadows=False),
    "GSOC": cv2.bgsegm.createBackgroundSubtractorGSOC,
}


def opencv(name, frames):
    """A subtractor at its defaults, and a 5 x 5 median."""
    subtractor, masks = SUBTRACTORS[name](), np.empty(frames.shape[:3], np.uint8)
    for frame, mask in zip(frames, masks, strict=True):
        cv2.medianBlur(subtractor.apply(frame), 5, mask)
    return masks


def first_frame(frames):
    """The trivial background, with a fixed threshold."""
    distances = (cv2.absdiff(frame, frames[0]).max(-1) for frame in frames)
    return np.stack([cv2.medianBlur(np.uint8(distance > 30), 5) for distance in distances])


def without_patterns(frames):
    """The model with its low-rank part switched off."""
    with patch.object(lighting, "learn", lambda patterns, *_: patterns):
        jax.clear_caches()
        masks = background.extract(frames, fraction=1 - 1e-9).masks  # not the cached kernel
    return masks


def under_a_lamp(frames):
    sides = np.linspace(-0.3, 0.3, frames.shape[2], dtype=np.float32)[:, None]
    gains = (1 + min(t / 400, 1) * np.sin(t / 15) * sides for t in range(len(frames)))
    return np.stack(
        [np.uint8((f * gain).clip(0, 255)) for f, gain in zip(frames, gains, strict=True)]
    )


def speed(name, frames, truth, peers=("MOG2", "KNN")):
    def score(masks):
        return 1 - background.score(masks, truth).f_measure

    ours = lambda: background.extract(frames).masks  # noqa: E731
    rivals = {peer: partial(opencv, peer, frames) for peer in peers}
    quality = {"score": score, "trivial": score(first_frame(frames))}
    return Case(f"extract, {name}", len(frames), ours, rivals, repeats=3, **quality)


def cleaning(masks):
    def theirs():
        square = np.ones((7, 7), np.uint8)
        medians = (cv2.medianBlur(mask, 5) for mask in masks.view(np.uint8))
        return np.count_nonzero([cv2.morphologyEx(m, cv2.MORPH_CLOSE, square) for m in medians])

    ours = lambda: np.count_nonzero(background.clean_up(masks))  # noqa: E731
    return Case("clean_up, 320 x 240", len(masks), ours, {"OpenCV": theirs})


def generated(*shape):
    return map(np.stack, zip(*background.scene(*shape), strict=True))


def sequence(folder, unscored=0):
    clip = media.open_clip(folder / "input")
    frames = np.stack(list(clip.frames))
    blank = np.full(frames.shape[1:3], 85, np.uint8)
    masks = enumerate(true_masks(folder / "groundtruth", clip))
    return frames, np.stack([blank if m is None or k < unscored else m for k, m in masks])


def cases(options):
    yield cleaning(list(generated(100, 240, 320))[1])
    if options.quick:
        yield speed("generated, 128 x 96", *generated(100, 96, 128), SUBTRACTORS)
        return
    yield speed("generated, 352 x 288", *generated(200, 288, 352), SUBTRACTORS)
    for height, width in (120, 160), (405, 535), (480, 640), (720, 1280), (1080, 1920):
        frames = int(np.clip(4e7 // (height * width), 64, 600))
        yield speed(f"generated, {width} x {height}", *generated(frames, height, width))
    if options.data:
        folder = options.data / "highway" / "input"
        run, frames = partial(command, "background", folder), len(list(folder.glob("*.jpg")))
        yield Case("ofwjax background, highway", frames, run, repeats=1)


def main():
    methods = {
        "ofwjax": lambda frames: background.extract(frames).masks,
        "Two passes": lambda frames: background.extract(frames, two_pass=True).masks,
        "No patterns": without_patterns,
        **{name: partial(opencv, name) for name in SUBTRACTORS},
        "First frame": first_frame,
    }
    print(f"| Clip | {' | '.join(methods)} |\n|---|" + "--:|" * len(methods))
    for argument in (a for a in sys.argv[1:] if a != "--lamp"):
        folder, _, unscored = argument.partition(":")
        frames, truth = sequence(Path(folder), int(unscored or 0))
        frames = under_a_lamp(frames) if "--lamp" in sys.argv else frames
        scores = (background.score(method(frames), truth).f_measure for method in methods.values())
        print(f"| {Path(folder).name} | {' | '.join(f'{s:.3f}' for s in scores)} |", flush=True)


if __name__ == "__main__":
    main()
