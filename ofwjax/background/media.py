"""Open a video, an image of many pages or a folder of images as a clip. Needs the `apps` extra."""

import re
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
from natsort import natsorted, ns

from ofwjax.background import images
from ofwjax.background.levels import Levels
from ofwjax.background.videos import Video


class Clip(NamedTuple):
    """RGB uint8 frames, read on demand. One that cannot be used raises a ValueError that names it.

    `numbers` are those in the files' names, where each file of a folder is one numbered frame.
    """

    frames: Iterator[np.ndarray]
    length: int | None
    rate: Fraction | None
    numbers: list[int] | None = None


def open_clip(path: Path, *, count: bool = False) -> Clip:
    """The frames of a file, or of a folder's images in natural order.

    A video states a length that may be missing or wrong. With `count`, its frames are counted.
    """
    if path.is_dir():
        paths = image_paths(path)
        length = sum(map(images.count_pages, paths))
        frames = _as_rgb((file, images.pages(file)) for file in paths)
        return Clip(frames, length, None, numbers_of(paths) if length == len(paths) else None)
    if path.suffix.lower() in images.SUFFIXES:
        frames = _as_rgb([(path, images.pages(path))])
        return Clip(frames, images.count_pages(path), images.rate(path))
    video = Video(path)
    counted = Video(path).count() if count and path.is_file() else None  # a pipe is read only once
    return Clip(_as_rgb([(path, video.frames())]), counted or video.length, video.rate)


def image_paths(folder: Path) -> list[Path]:
    """The folder's images, frame2 before frame10. Beside numbered ones, others are strays."""
    paths = [
        path
        for path in folder.iterdir()
        if path.suffix.lower() in images.SUFFIXES
        and not path.name.startswith(".")
        and path.is_file()
    ]
    if not paths:
        raise ValueError(f"{folder} holds no images. Name the folder that has the frames in it.")
    numbered = [path for path in paths if re.search(r"\d", path.stem)]
    return natsorted(
        numbered if 2 * len(numbered) > len(paths) else paths, lambda p: p.name, alg=ns.IGNORECASE
    )


def numbers_of(paths: list[Path]) -> list[int] | None:
    """The last number in the names that tells all the files apart: 41 in `0041_cam2.png`."""
    fields = (map(int, reversed(re.findall(r"\d+", path.stem))) for path in paths)
    columns = zip(*fields, strict=False)
    return next((list(column) for column in columns if len(set(column)) == len(paths)), None)


def _as_rgb(files: Iterable[tuple[Path, Iterator[np.ndarray]]]) -> Iterator[np.ndarray]:
    """The frames of each file as RGB uint8, all of one size."""
    levels, first, number = Levels(), None, 1
    for path, frames in files:
        while (frame := _next_frame(frames, number)) is not None:
            size = f"{frame.shape[1]} x {frame.shape[0]}"
            first = first or size
            if size != first:
                raise ValueError(
                    f"Frame {number} ({path.name}) is {size}, but the earlier ones are {first}."
                )
            image = levels(np.atleast_3d(frame)[..., :3])
            yield image if image.shape[2] == 3 else image.repeat(3, axis=2)
            number += 1


def _next_frame(frames: Iterator[np.ndarray], number: int) -> np.ndarray | None:
    try:
        return next(frames, None)
    except ValueError as error:
        raise ValueError(f"Frame {number}: {error}") from error
