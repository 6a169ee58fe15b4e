"""Pair a folder of true masks with a clip's frames, in the layout of changedetection.net."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from charset_normalizer import from_path

from ofwjax.background import images, media

_LABELS = np.array([0, 50, 85, 170, 255], np.uint8)
_OUTSIDE, _MOTION = _LABELS[2], _LABELS[4]
_NEAREST_LABEL = _LABELS[np.abs(np.arange(256)[:, None] - _LABELS).argmin(axis=1)]
_LOSSY = {".jp2", ".jpeg", ".jpg", ".webp"}


def true_masks(folder: Path, clip: media.Clip) -> Iterator[np.ndarray | None]:
    """Each frame's labels for `score`, or None for a frame that is not scored.

    The folder is checked at once, and its masks are read on demand.
    """
    paths = [path for path in media.image_paths(folder) if path.stem.lower() != "roi"]
    pairs = _pair(folder, paths, clip)
    first, last = _temporal_roi(folder)
    if not any(path and numbers[0] <= last and first <= numbers[-1] for path, numbers in pairs):
        raise ValueError(
            f"The temporalROI.txt beside {folder} scores frames {first} to {last}, of which none "
            "has a mask. Correct it, or remove it."
        )
    inside = _spatial_roi(folder)

    def read() -> Iterator[np.ndarray | None]:
        for path, numbers in pairs:
            if path is None or numbers[-1] < first or last < numbers[0]:
                yield from [None] * len(numbers)
                continue
            for number, page in enumerate(images.pages(path), numbers[0]):
                yield _within(inside, _labels(page, path)) if first <= number <= last else None

    return read()


def _pair(folder: Path, paths: list[Path], clip: media.Clip) -> list[tuple[Path | None, range]]:
    """In the frames' order, each mask file (or None), and the numbers of the frames it covers."""
    counts = [images.count_pages(path) for path in paths]
    numbers = media.numbers_of(paths) if sum(counts) == len(paths) else None
    if sum(counts) == clip.length:  # one mask for each frame, however the two are numbered
        starts = numbers or clip.numbers or np.cumsum([1, *counts[:-1]]).tolist()
        if clip.numbers and abs(starts[0] - clip.numbers[0]) > 1 and {*starts} & {*clip.numbers}:
            raise ValueError(
                f"{folder} has as many masks as there are frames, but they are numbered from "
                f"{starts[0]} and the frames from {clip.numbers[0]}. Number them alike, or remove "
                "the masks that have no frame."
            )
        return [(p, range(s, s + n)) for p, s, n in zip(paths, starts, counts, strict=True)]

    by_number = dict(zip(numbers or [], paths, strict=False))
    start = 0 if 0 in by_number else 1
    length = clip.length or max(by_number, default=0) + 1  # a pipe's length is unknown
    frames = clip.numbers or range(start, start + length)
    if by_number.keys().isdisjoint(frames):
        raise ValueError(
            f"The {sum(counts)} masks in {folder} match none of the {length} frames by "
            "number. Give one mask for each frame, or name each mask after its frame's number."
        )
    return [(by_number.get(number), range(number, number + 1)) for number in frames]


def _beside(folder: Path, name: str) -> Path | None:
    """The file of this name, in any letter case, in the folder or in its parent."""
    places = folder, Path(os.path.abspath(folder)).parent
    found = (path for place in places for path in place.glob("*") if path.name.lower() == name)
    return next(found, None)


def _temporal_roi(folder: Path) -> tuple[float, float]:
    """The numbers of the first and the last mask to score."""
    if (path := _beside(folder, "temporalroi.txt")) is None:
        return 0, np.inf
    text = str(from_path(path).best())
    if not (match := re.fullmatch(r"\s*(\d+)[\s,;]+(\d+)\s*", text)):
        raise ValueError(f'{path} must hold the first and last frame to score, like "470 1700".')
    return int(match[1]), int(match[2])


def _spatial_roi(folder: Path) -> np.ndarray | None:
    """Which pixels to score, unless all are."""
    if (path := _beside(folder, "roi.bmp")) is None:
        return None
    inside = _grey(next(images.pages(path))) != 0
    # The benchmark's "traffic" has an all-white ROI of another size than its frames.
    return None if inside.all() else inside


def _within(inside: np.ndarray | None, labels: np.ndarray) -> np.ndarray:
    if inside is None:
        return labels
    if inside.shape != labels.shape:
        raise ValueError(
            f"ROI.bmp has shape {inside.shape}, but the true masks have {labels.shape}. "
            "Resize it, or remove it."
        )
    return np.where(inside, labels, _OUTSIDE)


def _grey(page: np.ndarray) -> np.ndarray:
    """The brightest colour of each pixel, so that red marks motion as white does."""
    if page.ndim == 2:
        return page
    grey = np.maximum(np.maximum(page[..., 0], page[..., 1]), page[..., 2])
    if page.shape[2] == 3 or page[..., 3].all():
        return grey
    # A mask drawn on a transparent layer may have its shape in the alpha channel alone.
    return np.where(page[..., 3] > 0, grey, 0) if np.ptp(grey) else page[..., 3]


def _labels(page: np.ndarray, path: Path) -> np.ndarray:
    """A mask in the labels of changedetection.net, whichever way it was saved."""
    grey = _grey(page)
    if grey.dtype != np.uint8 and grey.max() > 255 and not (grey % 257).any():
        grey = grey // 257  # the same labels in 16 bits
    unknown = grey[np.logical_and.reduce([grey != label for label in _LABELS])]
    if not unknown.size:
        return grey
    peak, is_lossy = grey.max(), path.suffix.lower() in _LOSSY
    if ((grey == 0) | (grey == peak)).all() and not is_lossy:
        return (grey != 0) * _MOTION  # two values, such as 0 and 1
    # Compression blurs the labels. A mask of 0 and 1 does not survive it.
    if is_lossy and grey.dtype == np.uint8 and peak > 4:
        return _NEAREST_LABEL[grey]
    raise ValueError(
        f"The true mask {path.name} holds the value {unknown[0]}. Save masks as PNG, with 0 for "
        "the background and one value for motion, or with the labels 0, 50, 85, 170 and 255."
    )
