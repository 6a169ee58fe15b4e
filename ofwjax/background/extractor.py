"""Background extraction for a whole clip, for a stream of chunks, or a frame at a time."""

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ofwjax._checks import check_count, check_range
from ofwjax._compile import compiled
from ofwjax.background import detection, paper, resolution
from ofwjax.background.levels import Levels
from ofwjax.background.masks import without_small_objects
from ofwjax.runners.chunks import Played, play_chunk, rounds_per_chunk, scan_chunks

MAX_PIXELS = 2**25  # 8K video has fewer

Model = Literal["robust", "talk"]

_MODELS: dict[str, Any] = {"robust": detection, "talk": paper}


# Enough frames to make up for the scratch memory that each call must fault in.
frames_per_chunk = functools.partial(rounds_per_chunk, budget=2**25, most=32)


class Extraction(NamedTuple):
    """Boolean masks of what moves, (frames, height, width), and the last frame's background."""

    masks: np.ndarray
    background: np.ndarray


def extract(
    frames: Any,
    *,
    sensitivity: float = 1.0,
    min_area: int | None = None,
    two_pass: bool = False,
    fraction: float = 1.0,
    model: Model = "robust",
) -> Extraction:
    """Find what moves in each frame: by default, from that frame and the earlier ones only.

    Args:
        frames: Of shape (frames, height, width) or (frames, height, width, 3). Integers other
            than uint8, and floats, are mapped to uint8 by the range that their values use.
        sensitivity: At 2, changes half as large are marked, and at 0.5 only those twice as large.
        min_area: The pixels of the smallest object to mark. By default, about 16, or more in frames
            so large that the model works at a lower resolution.
        two_pass: Whether to learn the background from the whole clip first. That also finds what is
            there from the first frame on.
        fraction: The share of the pixels to learn from. Masks always cover them all.
        model: "talk" is the model of Kalhan et al., kept for reproduction.

    >>> from ofwjax.background import scene, score
    >>> frames, truth = map(np.stack, zip(*scene(80, 48, 64)))
    >>> score(extract(frames).masks[40:], truth[40:]).f_measure > 0.9
    True
    """
    frames = np.asarray(frames)
    extractor = Extractor(
        sensitivity=sensitivity, min_area=min_area, fraction=fraction, model=model
    )
    if two_pass:
        extractor.preview([frames])
    return Extraction(extractor.push_chunk(frames), extractor.background)


class Extractor:
    """`extract` in constant memory. However the frames arrive, they get the same masks."""

    def __init__(
        self,
        *,
        sensitivity: float = 1.0,
        min_area: int | None = None,
        fraction: float = 1.0,
        model: Model = "robust",
    ) -> None:
        check_range("sensitivity", sensitivity, 0.01, 100)
        check_range("fraction", fraction, 0, 1, open_low=True)
        if model not in _MODELS:
            raise ValueError(f"model must be one of {list(_MODELS)}, got {model!r}.")
        self._min_area = None if min_area is None else check_count("min_area", min_area)
        self._model, self._options = model, (float(fraction), float(sensitivity))
        self._state: Any = None
        self._shape: tuple[int, ...] = ()
        self._levels = Levels()

    @property
    def background(self) -> np.ndarray:
        """The background of the latest frame, as uint8 in the frames' shape."""
        if self._state is None:
            raise ValueError("There is no background before the first frame.")
        image = np.asarray(_picture(self._model, self._state))[: self._shape[0], : self._shape[1]]
        return np.broadcast_to(
            image[..., 0] if len(self._shape) == 2 else image, self._shape
        ).copy()

    def preview(self, chunks: Iterable[Any]) -> None:
        """Make the first of two passes: learn the background from all the frames, and mark none.

        By the clip's end, what stood in its first frame has left, and shown what was behind it.
        """
        if self._model != "robust":
            raise ValueError(f'Two passes need model="robust", got {self._model!r}.')
        deque(self._play(chunks), maxlen=0)
        if self._state is not None:
            self._state = detection.settled(self._state)

    def push(self, frame: Any) -> np.ndarray:
        """The mask of the next frame."""
        chunk = self._checked(np.asarray(frame)[None])
        self._state, masks = play_chunk(self._started(chunk), self._kernel(), chunk, np.int32(1))
        return self._sifted(np.array(masks))[0]

    def push_chunk(self, frames: Any) -> np.ndarray:
        """The masks of the next frames."""
        frames = np.asarray(frames)
        masks, done = np.empty(frames.shape[:3], bool), 0
        for _, part in self.stream([frames]):
            masks[done : done + len(part)] = part
            done += len(part)
        return masks

    def stream(self, chunks: Iterable[Any]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (uint8 frames, masks) in pieces of its own choosing, while the next chunk loads."""
        for played in self._play(chunks):
            frames = played.chunk[: played.rounds].reshape(-1, *self._shape)
            yield frames, self._sifted(np.asarray(played.outputs)[: played.rounds])

    def _play(self, chunks: Iterable[Any]) -> Iterator[Played]:
        checked = filter(len, map(self._checked, chunks))
        if (first := next(checked, None)) is None:
            return
        size = min(frames_per_chunk(first[0].nbytes), 2 ** (len(first) - 1).bit_length())
        start = self._started(first)
        for played in scan_chunks(self._kernel(), start, itertools.chain([first], checked), size):
            self._state = played.carry
            yield played

    def _sifted(self, masks: np.ndarray) -> np.ndarray:
        if self._min_area is None:
            return masks
        return np.stack([without_small_objects(mask, self._min_area) for mask in masks])

    def _settings(self) -> detection.Settings:
        scale = resolution.choose_scale(self._shape[0] * self._shape[1], self._min_area)
        return detection.Settings(*self._options, scale)

    def _kernel(self) -> Any:
        return _kernel(self._model, self._settings())

    def _started(self, chunk: np.ndarray) -> Any:
        if self._state is None:
            self._state = _first_state(self._model, self._settings(), chunk[0])
        return self._state

    def _checked(self, frames: Any) -> np.ndarray:
        """The frames as uint8 with a channel axis, if they are like the earlier ones."""
        frames = np.asarray(frames)
        shape = frames.shape[1:]
        if len(shape) < 2 or shape[2:] not in ((), (1,), (3,)) or 0 in shape:
            raise ValueError(f"A frame must be (height, width) or (height, width, 3), got {shape}.")
        if not np.can_cast(frames.dtype, np.float64):
            raise TypeError(f"Frames must hold integers or floats, got {frames.dtype}.")
        if shape[0] * shape[1] > MAX_PIXELS:
            raise ValueError(f"A frame may have {MAX_PIXELS:,} pixels, got {shape}. Scale it down.")
        if shape != (self._shape or shape):
            raise ValueError(f"A frame has shape {shape}, but the earlier ones had {self._shape}.")
        self._shape = shape
        if frames.dtype != np.uint8:
            frames = np.fromiter(map(self._levels, frames), (np.uint8, shape), len(frames))
        return frames if len(shape) == 3 else frames[..., None]


@functools.cache
def _kernel(model: str, settings: detection.Settings) -> Any:
    """One object for each setting, so that every extractor shares its compiled code."""
    return functools.partial(_MODELS[model].play_frames, settings)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _first_state(model: str, settings: detection.Settings, frame: jax.Array) -> Any:
    return _MODELS[model].first_state(settings, frame)


@compiled
def _picture(model: str, state: Any) -> jax.Array:
    image = jnp.clip(jnp.round(_MODELS[model].background(state)), 0, 255)
    return jnp.moveaxis(image.astype(jnp.uint8), 0, -1)
