"""Read a video or a folder of images, and write the results. Needs the `apps` extra."""

import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from natsort import natsorted, ns
from PIL import Image, ImageOps

_IMAGE_SUFFIXES = set(".bmp .gif .jpeg .jpg .jp2 .pbm .pgm .png .pnm .ppm .tif .tiff .webp".split())  # noqa: SIM905


class Clip(NamedTuple):
    """RGB frames, read on demand. A frame that cannot be used raises a ValueError that names it."""

    frames: Iterator[np.ndarray]
    length: int | None
    rate: Fraction | None
    paths: list[Path] | None = None


def open_clip(path: Path) -> Clip:
    """The frames of a video file, or of a folder's images in natural order."""
    if path.is_dir():
        paths = image_paths(path)
        frames = ((p.name, read_image(p, "RGB", f"Frame {n}")) for n, p in enumerate(paths, 1))
        return Clip(_of_one_size(frames), len(paths), None, paths)
    try:
        container = av.open(f"file:{path}")
    except av.FFmpegError as error:
        raise ValueError(
            f"{path} is not a video, or is cut off before frame 1: {error.strerror}."
        ) from error
    if not container.streams.video:
        container.close()
        raise ValueError(f"{path} holds no video.")
    stream = container.streams.video[0]
    stated = stream.guessed_rate or stream.average_rate
    rate = Fraction(stated.numerator, stated.denominator) if stated else None
    return Clip(_of_one_size(_decode(container, stream, path.name)), stream.frames or None, rate)


def image_paths(folder: Path) -> list[Path]:
    """The folder's images, frame2 before frame10. Beside numbered ones, others are strays."""
    paths = [
        path
        for path in folder.iterdir()
        if path.suffix.lower() in _IMAGE_SUFFIXES
        and not path.name.startswith(".")
        and path.is_file()
    ]
    if not paths:
        raise ValueError(f"{folder} holds no images. Name the folder that has the frames in it.")
    numbered = [path for path in paths if number_of(path) is not None]
    return natsorted(
        numbered if 2 * len(numbered) > len(paths) else paths, lambda p: p.name, alg=ns.IGNORECASE
    )


def number_of(path: Path) -> int | None:
    """The last number in a file's name."""
    numbers = re.findall(r"\d+", path.stem)
    return int(numbers[-1]) if numbers else None


def read_image(path: Path, mode: str, what: str) -> np.ndarray:
    """An image as uint8, upright and without alpha. Sixteen-bit values keep their high byte."""
    try:
        with Image.open(path) as file:
            ImageOps.exif_transpose(file, in_place=True)
            if file.mode == "F":
                raise ValueError("its floating-point values have no known range")
            if file.mode.startswith("I"):  # Pillow would clip these at 255
                return np.asarray(
                    Image.fromarray((np.asarray(file) >> 8).astype(np.uint8)).convert(mode)
                )
            return np.asarray(file.convert(mode))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{what} ({path.name}) cannot be read: {error}.") from error


def _of_one_size(frames: Iterator[tuple[str, np.ndarray]]) -> Iterator[np.ndarray]:
    first = None
    for number, (name, frame) in enumerate(frames, 1):
        size = f"{frame.shape[1]} x {frame.shape[0]}"
        first = first or size
        if size != first:
            raise ValueError(
                f"Frame {number} ({name}) is {size}, but the earlier ones are {first}."
            )
        yield frame


def _decode(container: Any, stream: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    count, packets, end = 0, 0, 0.0
    period = 1 / float(stream.average_rate or stream.guessed_rate or 25)
    tick = float(stream.time_base)  # a frame that the decoder gives up may lack its own
    with container:
        try:
            for packet in container.demux(stream):
                packets += bool(packet.size)
                # A cut packet is left out, and the decoder gives up the good frames that it holds.
                for frame in stream.decode(None if packet.is_corrupt else packet):
                    if frame.is_corrupt:
                        raise ValueError(f"Frame {count + 1} of {name} is damaged.")
                    count += 1
                    end = tick * (frame.pts or 0) + (tick * frame.duration or period)
                    image = frame.to_ndarray(format="rgb24")
                    yield name, np.rot90(image, round(frame.rotation / 90))
                if packet.is_corrupt:
                    raise ValueError(f"{name} is cut off or damaged at frame {count + 1}.")
        except av.FFmpegError as error:
            raise ValueError(
                f"Frame {count + 1} of {name} cannot be decoded: {error.strerror}."
            ) from error
        # FFmpeg ends a cut file quietly, so compare with the length that the file declares.
        if not count or (
            packets != stream.frames
            and end < _declared_seconds(container, stream, period) - 1.5 * period
        ):
            raise ValueError(f"{name} is cut off at frame {count + 1}.")


def _declared_seconds(container: Any, stream: Any, period: float) -> float:
    if stream.frames:
        return stream.frames * period
    if "matroska" not in container.format.name:  # other formats only estimate it
        return 0
    if tag := stream.metadata.get("DURATION"):
        return sum(float(part) * 60**power for power, part in enumerate(reversed(tag.split(":"))))
    return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0


class SideBySide:
    """An H.264 video of each frame beside the background and the mask."""

    def __init__(self, path: Path, rate: Fraction, height: int, width: int) -> None:
        self._container = av.open(f"file:{path}", "w")
        self._size = height, width
        rows, columns = height + height % 2, 3 * width + width % 2  # the codec needs even sides
        self._canvas = np.zeros((rows, columns, 3), np.uint8)
        self._stream = self._container.add_stream(
            "libx264",
            rate.limit_denominator(65535),
            {"preset": "ultrafast"},
            width=columns,
            height=rows,
        )

    def write(self, frames: np.ndarray, background: np.ndarray, masks: np.ndarray) -> None:
        """Add frames and their masks, beside one background."""
        height, width = self._size
        left, middle, right = (self._canvas[:height, k * width : (k + 1) * width] for k in range(3))
        middle[:] = background
        for frame, mask in zip(frames, masks, strict=True):
            left[:] = frame
            right[..., 0] = right[..., 1] = right[..., 2] = mask * np.uint8(255)
            self._container.mux(self._stream.encode(av.VideoFrame.from_ndarray(self._canvas)))

    def close(self) -> None:
        """Finish the file."""
        self._container.mux(self._stream.encode())
        self._container.close()
