"""Background extraction beside OpenCV.

`python -m benchmarks.video HIGHWAY` prints the table of F-measures, for a changedetection.net
sequence's folder.
"""

import sys
from functools import partial
from pathlib import Path

import cv2
import jax
import numpy as np

from benchmarks.completion.ratings import command
from benchmarks.harness import Case
from ofwjax import background
from ofwjax.background import media
from ofwjax.background.truth import true_masks

SUBTRACTORS = {"MOG2": cv2.createBackgroundSubtractorMOG2, "KNN": cv2.createBackgroundSubtractorKNN}


def opencv(name, frames, shadows=False, median=True):
    """Without shadow detection, which is faster, shadows count as motion."""
    subtractor = SUBTRACTORS[name](detectShadows=shadows)
    masks = np.empty(frames.shape[:3], np.uint8)
    for frame, mask in zip(frames, masks, strict=True):
        subtractor.apply(frame, mask)
        if shadows:
            mask[mask < 255] = 0
        if median:
            cv2.medianBlur(mask, 5, mask)
    return masks


def running_median(frames, threshold=25):
    """Each pixel's estimate moves one grey level toward every frame."""
    estimate, masks = frames[0].astype(np.int16), np.empty(frames.shape[:3], bool)
    for frame, mask in zip(frames, masks, strict=True):
        difference = frame - estimate
        mask[:] = np.abs(difference).max(-1) > threshold
        estimate += np.sign(difference)
    return masks


def error(masks, truth):
    """One over the F-measure, on a few frames so that scoring takes no time."""
    step = len(masks) // 8
    return 1 / background.score(masks[step::step], truth[step::step]).f_measure


def speed(name, frames, truth, fraction=1.0):
    def ours(fraction=fraction):
        return error(background.extract(frames, fraction=fraction).masks, truth)

    if fraction < 1:
        name = f"extract, {name}, learning from {fraction:.0%}"
        rivals = {"every pixel": partial(ours, 1.0)}
        return Case(name, len(frames), ours, rivals, target=1, repeats=3)
    rivals = {name: lambda name=name: error(opencv(name, frames), truth) for name in SUBTRACTORS}
    name, nbytes = f"extract, {name}", frames[0].nbytes
    return Case(name, len(frames), ours, rivals, input_bytes=nbytes, repeats=2)


def generated(*shape):
    return map(np.stack, zip(*background.scene(*shape), strict=True))


def sequence(folder):
    clip = media.open_clip(folder / "input")
    frames = np.stack(list(clip.frames))
    unscored = np.full(frames.shape[1:3], 85, np.uint8)
    masks = true_masks(folder / "groundtruth", clip)
    return frames, np.stack([unscored if mask is None else mask for mask in masks])


def cases(options):
    yield speed("generated, 352 x 288", *generated(200, 288, 352))
    if options.quick:
        return
    yield speed("generated, 1080p", *generated(64, 1080, 1920))
    if options.data:
        frames, truth = sequence(options.data / "highway")
        for fraction in 1.0, 0.75, 0.5, 0.25:
            yield speed("highway", frames, truth, fraction)
        run = partial(command, "background", options.data / "highway" / "input")
        yield Case("ofwjax background, highway", len(frames), run, repeats=1)


def main():
    frames, truth = sequence(Path(sys.argv[1]))

    def line(name, *masks):
        scores = ("" if m is None else f"{background.score(m, truth).f_measure:.3f}" for m in masks)
        print(f"| {name} | {' | '.join(scores)} |")

    print("| Method | With a 5 x 5 median | With `clean_up` |\n|---|--:|--:|")
    for fraction in 1.0, 0.75, 0.5, 0.25:
        masks = background.extract(frames, fraction=fraction).masks
        line(f"ofwjax, learning from {fraction:.0%} of the pixels", None, masks)
    line("ofwjax, the paper's model", None, background.extract(frames, model="talk").masks)
    raw = {"Running median": partial(running_median, frames)}
    for name in SUBTRACTORS:
        raw[f"{name}, shadows as motion"] = partial(opencv, name, frames, median=False)
        raw[f"{name}, shadows removed"] = partial(opencv, name, frames, shadows=True, median=False)
    for name, method in raw.items():
        masks = (method() > 0).view(np.uint8)
        medians = np.stack([cv2.medianBlur(mask, 5) for mask in masks])
        line(name, medians, jax.lax.map(background.clean_up, masks))


if __name__ == "__main__":
    main()
