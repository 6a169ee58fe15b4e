"""Read and write video files. Needs the `apps` extra."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np


class Video:
    """An open video file. `length` and `rate` are what it states, if it does."""

    def __init__(self, path: Path) -> None:
        self._name = path.name
        try:
            self._container = av.open(f"file:{path}")
        except av.FFmpegError as error:
            raise ValueError(
                f"{path} is not a video, or is cut off before frame 1: {error.strerror}."
            ) from error
        if not self._container.streams.video:
            self._container.close()
            raise ValueError(f"{path} holds no video.")
        stream: Any = self._container.streams.best("video")  # the first may be a cover picture
        self._stream, rate = stream, stream.guessed_rate or stream.average_rate
        self.rate = Fraction(rate.numerator, rate.denominator) if rate else None
        self.length: int | None = stream.frames or None

    def frames(self) -> Iterator[np.ndarray]:
        """Each frame as FFmpeg shows it, at its full bit depth. This uses the file up."""
        name, stream = self._name, self._stream
        count, packets, end = 0, 0, 0.0
        period = 1 / float(stream.average_rate or stream.guessed_rate or 25)
        tick = float(stream.time_base)  # a frame that the decoder gives up may lack its own
        with self._container as container:
            try:
                for packet in container.demux(stream):
                    packets += bool(packet.size)
                    # A cut packet is left out, and the decoder gives up the good frames it holds.
                    for frame in stream.decode(None if packet.is_corrupt else packet):
                        if frame.is_corrupt:
                            raise ValueError(f"{name} is damaged.")
                        count += 1
                        end = tick * (frame.pts or 0) + (tick * frame.duration or period)
                        yield _pixels(frame)
                    if packet.is_corrupt:
                        raise ValueError(f"{name} is cut off or damaged.")
            except av.FFmpegError as error:
                raise ValueError(f"{name} cannot be decoded: {error.strerror}.") from error
            # FFmpeg ends a cut file quietly, so compare with the length that the file declares.
            if not count or (
                packets != stream.frames
                and end < _declared_seconds(container, stream, period) - 1.5 * period
            ):
                raise ValueError(f"{name} is cut off.")

    def count(self) -> int:
        """The number of frames, from the packets, without decoding. This uses the file up."""
        count = 0
        with self._container as container, suppress(av.FFmpegError):  # `frames` reports damage
            for packet in container.demux(self._stream):
                count += bool(packet.size) and not packet.is_discard
        return count


def _pixels(frame: Any) -> np.ndarray:
    if "f32" in frame.format.name:  # a conversion would clip floats to 0..1
        image = frame.to_ndarray()
    else:
        is_deep = frame.format.components[0].bits > 8
        image = frame.to_ndarray(format="rgb48le" if is_deep else "rgb24")
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    # The pixel (x, y) is shown at (a x + c y, b x + d y). An angle alone would miss a mirror.
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5]
    if abs(b) > abs(a):
        image, a, d = image.swapaxes(0, 1), c, b
    return image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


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
