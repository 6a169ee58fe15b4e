"""Read image files, each of one page or of many. Needs the `apps` extra."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from ofwjax.background.videos import Video

_PAGED = {".apng", ".gif", ".png", ".tif", ".tiff", ".webp"}  # the others hold one picture
SUFFIXES = _PAGED | {".bmp", ".jp2", ".jpeg", ".jpg", ".pbm", ".pgm", ".pnm", ".ppm"}


def pages(path: Path) -> Iterator[np.ndarray]:
    """Each page, upright and at its full bit depth: grey (height, width), RGB or RGBA."""
    with _opened(path) as file:
        # Pillow holds colour in eight bits, which is too few to find a narrow band of values in.
        if file.mode.startswith("RGB") and _may_be_deep(file):
            if file.format == "TIFF" and file.is_animated:  # FFmpeg reads only the first page
                raise ValueError("it is a stack in 16-bit colour. Save each page as a file")
            yield from Video(path).frames()
        else:
            yield from map(_pixels, _each_page(file))


def count_pages(path: Path) -> int:
    """How many pages a file has. A damaged file counts as one, and is reported when it is read."""
    if path.suffix.lower() not in _PAGED:
        return 1
    try:
        with _opened(path) as file:
            if file.format == "TIFF":
                return sum(1 for _ in _each_page(file))
            return getattr(file, "n_frames", 1)
    except ValueError:
        return 1


def rate(path: Path) -> Fraction | None:
    """The frame rate of an animation."""
    with _opened(path) as file:
        if file.format == "WEBP":  # which states a frame's duration only once it is decoded
            file.load()
        milliseconds = file.info.get("duration")
    return 1000 / Fraction(milliseconds) if milliseconds else None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    # Pillow reports a cut-off TIFF or GIF with almost any of these.
    errors = OSError, EOFError, LookupError, SyntaxError, TypeError, ValueError
    try:
        with Image.open(path) as file:
            yield file
    except UnidentifiedImageError as error:
        raise ValueError(
            f"{path.name} is damaged, or holds a kind of pixel that Pillow cannot read, such as "
            "64-bit or colour floats. Save it with 16-bit integers or grey 32-bit floats."
        ) from error
    except (*errors, Image.DecompressionBombError) as error:
        raise ValueError(f"{path.name} cannot be read: {str(error).rstrip('.')}.") from error


def _each_page(file: Any) -> Iterator[Any]:
    if file.format != "TIFF":
        # A camera's JPEG, which Pillow calls MPO, may add a preview that is no frame.
        yield from [file] if file.format == "MPO" else ImageSequence.Iterator(file)
        return
    declared = re.match(r"(?s)ImageJ=.*images=(\d+)", str(file.tag_v2.get(Tag.ImageDescription)))
    if declared and int(declared[1]) > 1 and not file.is_animated:
        raise ValueError("it lists only its first page, as ImageJ does above 4 GB. Split the stack")
    for page in ImageSequence.Iterator(file):
        is_thumbnail = file.tell() and file.tag_v2.get(Tag.NewSubfileType, 0) & 1
        if not is_thumbnail:
            yield page
    if file.tag_v2.next:  # Pillow stops quietly at a cut in the list of pages
        raise ValueError("it is cut off")


def _pixels(page: Any) -> np.ndarray:
    image = ImageOps.exif_transpose(page)
    if (
        page.format == "TIFF"
        and page.mode == "I"
        and 2 not in page.tag_v2.get(Tag.SampleFormat, ())
    ):
        return np.asarray(image).view(np.uint32)  # Pillow holds unsigned 32-bit values as signed
    if page.mode in ("F", "L", "RGB", "RGBA") or page.mode.startswith("I"):
        return np.asarray(image)
    return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))


def _may_be_deep(file: Any) -> bool:
    if file.format == "TIFF":
        return 16 in file.tag_v2.get(Tag.BitsPerSample, ())
    return file.format in ("JPEG2000", "PPM") or (
        file.format == "PNG" and ";16" in file.tile[0].args
    )
