"""Read a video, a TIFF stack or a folder of images, and write a video. Needs the `apps` extra."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from natsort import natsorted, ns
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from ofwjax.background.levels import Levels

_SUFFIX = re.compile(r"\.(a?png|bmp|gif|jp2|jpe?g|p[bgnp]m|tiff?|webp)", re.IGNORECASE)
# Pillow reports a cut-off TIFF or GIF with almost any of the built-in ones.
_BUILT_IN_ERRORS = OSError, EOFError, LookupError, SyntaxError, TypeError, ValueError
READ_ERRORS = *_BUILT_IN_ERRORS, Image.DecompressionBombError, av.FFmpegError


class Clip(NamedTuple):
    """RGB uint8 frames, read on demand. One that cannot be used raises a ValueError that names it.

    Where each file of a folder is one frame, it has their `paths` and any `numbers` in their names.
    """

    frames: Iterator[np.ndarray]
    length: int | None
    rate: Fraction | None
    numbers: list[int] | None = None
    paths: list[Path] | None = None


def open_clip(path: Path) -> Clip:
    """The frames of a video or an image of many pages, or of a folder's images in natural order."""
    if path.is_dir() or path.suffix.lower() in (".tif", ".tiff"):
        return _image_clip(image_paths(path) if path.is_dir() else [path], None)
    stream = _open_video(path)
    stated = stream.guessed_rate or stream.average_rate
    rate = Fraction(stated.numerator, stated.denominator) if stated else None
    if _SUFFIX.fullmatch(path.suffix):  # FFmpeg would take a cut GIF or PNG for a whole one
        stream.container.close()
        return _image_clip([path], rate)
    length = _count(_packets(path)) if path.is_file() else None  # a pipe can be read only once
    return Clip(_as_rgb([(path, _decode(stream))]), length, rate)


def _image_clip(paths: list[Path], rate: Fraction | None) -> Clip:
    length = sum(_count(_pages(path)) or 1 for path in paths)
    frames = _as_rgb((path, read_pages(path)) for path in paths)
    if length != len(paths):
        return Clip(frames, length, rate)
    return Clip(frames, length, rate, numbers_of(paths), paths)


def _count(frames: Iterator[Any]) -> int:
    """The number of frames before any damage, which is reported when they are decoded."""
    count = 0
    with suppress(*READ_ERRORS):
        for _ in frames:
            count += 1
    return count


def image_paths(folder: Path) -> list[Path]:
    """The folder's images, frame2 before frame10. Beside numbered ones, others are strays."""
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    paths = [path for path in visible if _SUFFIX.fullmatch(path.suffix) and path.is_file()]
    if not paths:
        raise ValueError(f"{folder} holds no images. Name the folder that has the frames in it.")
    numbered = [path for path in paths if re.search(r"\d", path.stem)]
    paths = numbered if 2 * len(numbered) > len(paths) else paths
    return natsorted(paths, lambda path: path.name, alg=ns.IGNORECASE)


def numbers_of(paths: list[Path]) -> list[int] | None:
    """The last number in the names that tells all the files apart: 41 in `0041_cam2.png`."""
    fields = (map(int, reversed(re.findall(r"\d+", path.stem))) for path in paths)
    columns = zip(*fields, strict=False)
    return next((list(column) for column in columns if len(set(column)) == len(paths)), None)


def _as_rgb(files: Iterable[tuple[Path, Iterator[np.ndarray]]]) -> Iterator[np.ndarray]:
    """The frames of each file as RGB uint8, all of one size."""
    levels, first, number = Levels(), None, 1
    for path, frames in files:
        try:
            for frame in frames:
                size = f"{frame.shape[1]} x {frame.shape[0]}"
                if size != (first := first or size):
                    raise ValueError(f"it is {size}, but the earlier frames are {first}")
                image = levels(np.atleast_3d(frame)[..., :3])
                yield image if image.shape[2] == 3 else image.repeat(3, axis=2)
                number += 1
        except READ_ERRORS as error:
            cause = getattr(error, "strerror", None) or error
            raise ValueError(f"Frame {number} ({path.name}) cannot be read: {cause}.") from error


def read_pages(path: Path) -> Iterator[np.ndarray]:
    """Each page of an image, upright and at its full bit depth: grey, RGB or RGBA."""
    for page in _pages(path):
        tags = getattr(page, "tag_v2", {})  # only a TIFF has them
        is_deep = 16 in tags.get(Tag.BitsPerSample, ()) or ";16" in str(page.tile)
        # Pillow holds colour in eight bits, which is too few to find a narrow band of values in.
        if page.mode.startswith("RGB") and (is_deep or page.format in ("JPEG2000", "PPM")):
            if tags and page.is_animated:
                raise ValueError("it is a stack in 16-bit colour. Save each page as a file")
            yield from _decode(_open_video(path))
            return
        image = ImageOps.exif_transpose(page)
        if not image.mode.startswith(("F", "I")) and image.mode != "L":
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        # Pillow holds a TIFF's unsigned 32-bit values as signed.
        is_unsigned = tags and image.mode == "I" and 2 not in tags.get(Tag.SampleFormat, ())
        yield np.asarray(image).view(np.uint32) if is_unsigned else np.asarray(image)


def _pages(path: Path) -> Iterator[Any]:
    """Pillow's pages, not yet decoded, without the previews that cameras and scanners add."""
    try:
        file: Any = Image.open(path)
    except UnidentifiedImageError as error:
        message = "it is damaged, or holds 64-bit or colour floats. Save it with 16-bit integers"
        raise ValueError(message) from error
    with file:
        tags: Any = getattr(file, "tag_v2", {})
        description = str(tags.get(Tag.ImageDescription))
        if re.search(r"(?m)^images=(?!1$)", description) and not file.is_animated:
            raise ValueError("it lists only one page, as ImageJ does above 4 GB. Split the stack")
        for page in [file] if file.format == "MPO" else ImageSequence.Iterator(file):
            if not (file.tell() and tags.get(Tag.NewSubfileType, 0) & 1):
                yield page
        if getattr(tags, "next", 0):  # Pillow stops quietly at a cut in a TIFF's list of pages
            raise ValueError("the file is cut off")


def _open_video(path: Path) -> Any:
    try:
        container = av.open(f"file:{path}")
    except av.FFmpegError as error:
        message = f"{path} is not a video, or is cut off before frame 1: {error.strerror}."
        raise ValueError(message) from error
    if not container.streams.video:
        container.close()
        raise ValueError(f"{path} holds no video.")
    return container.streams.best("video")  # the first may be a cover picture


def _packets(path: Path) -> Iterator[Any]:
    """One packet for each frame. The count that a video states may be missing or wrong."""
    stream = _open_video(path)
    with stream.container as container:
        yield from (p for p in container.demux(stream) if p.size and not p.is_discard)


def _decode(stream: Any) -> Iterator[np.ndarray]:
    """Each frame of a video stream. This closes its file."""
    packets, end = 0, None
    period = 1 / float(stream.average_rate or stream.guessed_rate or 25)
    tick = float(stream.time_base)  # a frame that the decoder gives up may lack its own
    with stream.container as container:
        for packet in container.demux(stream):
            packets += bool(packet.size)
            # A cut packet is left out, and the decoder gives up the good frames that it holds.
            for frame in stream.decode(None if packet.is_corrupt else packet):
                if frame.is_corrupt:
                    raise ValueError("the file is damaged")
                end = tick * (frame.pts or 0) + (tick * frame.duration or period)
                yield _as_shown(frame)
            if packet.is_corrupt:
                raise ValueError("the file is cut off or damaged")
        # FFmpeg ends a cut file quietly, so compare with the length that the file declares.
        declared = stream.frames * period or _matroska_seconds(container, stream)
        if end is None or (packets != stream.frames and end < declared - 1.5 * period):
            raise ValueError("the file is cut off")


def _matroska_seconds(container: Any, stream: Any) -> float:
    if "matroska" not in container.format.name:  # other formats only estimate their duration
        return 0
    if tag := stream.metadata.get("DURATION"):
        return sum(float(part) * 60**power for power, part in enumerate(reversed(tag.split(":"))))
    return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0


def _as_shown(frame: Any) -> np.ndarray:
    """The frame at its full bit depth, turned and mirrored as FFmpeg shows it."""
    layout = "rgb48le" if frame.format.components[0].bits > 8 else "rgb24"
    # A conversion would clip floats to 0..1.
    image = frame.to_ndarray(format=None if "f32" in frame.format.name else layout)
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    # The pixel (x, y) is shown at (a x + c y, b x + d y). An angle alone would miss a mirror.
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5]
    if abs(b) > abs(a):
        image, a, d = image.swapaxes(0, 1), c, b
    return image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


class SideBySide:
    """An H.264 video of each frame beside the background and the mask, halved above 1080p."""

    def __init__(self, path: Path, rate: Fraction, height: int, width: int) -> None:
        step = 2 if height * width > 2**21 else 1  # the encoder would take 700 MB for three of 4K
        self._kept = np.s_[::step, ::step]
        height, width = -(-height // step), -(-width // step)
        rows, columns = height + height % 2, 3 * width + width % 2  # the codec needs even sides
        self._canvas = np.zeros((rows, columns, 3), np.uint8)
        self._panels = np.hsplit(self._canvas[:height, : 3 * width], 3)
        self._container = av.open(f"file:{path}", "w")
        rate, options = rate.limit_denominator(65535), {"preset": "ultrafast"}
        self._stream = self._container.add_stream(
            "libx264", rate, options, width=columns, height=rows
        )

    def write(self, frames: np.ndarray, background: np.ndarray, masks: np.ndarray) -> None:
        """Add frames and their masks, beside one background."""
        left, middle, right = self._panels
        middle[:] = background[self._kept]
        for frame, mask in zip(frames, masks, strict=True):
            left[:] = frame[self._kept]
            right[..., 0] = right[..., 1] = right[..., 2] = mask[self._kept] * np.uint8(255)
            self._container.mux(self._stream.encode(av.VideoFrame.from_ndarray(self._canvas)))

    def close(self) -> None:
        """Finish the file."""
        self._container.mux(self._stream.encode())
        self._container.close()
