"""Background extraction for a whole clip, for a stream of chunks, or a frame at a time."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ofwjax._checks import check_range
from ofwjax._compile import compiled
from ofwjax.background import detection, talk
from ofwjax.background.levels import Levels
from ofwjax.runners.chunks import play_chunk, rounds_per_chunk, scan_chunks

MAX_PIXELS = 2**25  # 8K video has fewer

Model = Literal["robust", "talk"]

_MODELS: dict[str, Any] = {"robust": detection, "talk": talk}


# Enough frames to make up for the scratch memory that each call must fault in.
frames_per_chunk = functools.partial(rounds_per_chunk, budget=2**28, most=32)


class Extraction(NamedTuple):
    """Boolean masks of what moves, (frames, height, width), and the last frame's background."""

    masks: np.ndarray
    background: np.ndarray


def extract(frames: Any, *, fraction: float = 1.0, model: Model = "robust") -> Extraction:
    """Find what moves in each frame, from that frame and the earlier ones only.

    Args:
        frames: Of shape (frames, height, width) or (frames, height, width, 3). Integers other
            than uint8, and floats, are mapped to uint8 by the range that their values use.
        fraction: The share of the pixels to learn from. Masks always cover them all.
        model: "talk" is the model of Kalhan et al., kept for reproduction.

    >>> from ofwjax.background import scene, score
    >>> frames, truth = map(np.stack, zip(*scene(80, 48, 64)))
    >>> score(extract(frames).masks[40:], truth[40:]).f_measure > 0.9
    True
    """
    extractor = Extractor(fraction=fraction, model=model)
    return Extraction(extractor.push_chunk(frames), extractor.background)


class Extractor:
    """`extract` in constant memory. However the frames arrive, they get the same masks."""

    def __init__(self, *, fraction: float = 1.0, model: Model = "robust") -> None:
        check_range("fraction", fraction, 0, 1, open_low=True)
        if model not in _MODELS:
            raise ValueError(f"model must be one of {list(_MODELS)}, got {model!r}.")
        self._model, self._fraction = model, float(fraction)
        self._state: Any = None
        self._shape: tuple[int, ...] = ()
        self._levels = Levels()

    @property
    def background(self) -> np.ndarray:
        """The background of the latest frame, as uint8 in the frames' shape."""
        if self._state is None:
            raise ValueError("There is no background before the first frame.")
        image = np.asarray(_picture(self._model, self._state))
        return (
            image[..., 0] if len(self._shape) == 2 else np.broadcast_to(image, self._shape).copy()
        )

    def push(self, frame: Any) -> np.ndarray:
        """The mask of the next frame."""
        chunk = self._checked(np.asarray(frame)[None])
        kernel = _kernel(self._model, self._fraction)
        self._state, masks = play_chunk(self._started(chunk), kernel, chunk, np.int32(1))
        return np.array(masks)[0]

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
        checked = filter(len, map(self._checked, chunks))
        if (first := next(checked, None)) is None:
            return
        size = min(frames_per_chunk(first[0].nbytes), 2 ** (len(first) - 1).bit_length())
        kernel, start = _kernel(self._model, self._fraction), self._started(first)
        for played in scan_chunks(kernel, start, itertools.chain([first], checked), size):
            self._state = played.carry
            frames = played.chunk[: played.rounds].reshape(-1, *self._shape)
            yield frames, np.asarray(played.outputs)[: played.rounds]

    def _started(self, chunk: np.ndarray) -> Any:
        if self._state is None:
            self._state = _first_state(self._model, self._fraction, chunk[0])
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
def _kernel(model: str, fraction: float) -> Any:
    """One object for each setting, so that every extractor shares its compiled code."""
    return functools.partial(_MODELS[model].play_frames, fraction)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _first_state(model: str, fraction: float, frame: jax.Array) -> Any:
    return _MODELS[model].first_state(frame, fraction)


@compiled
def _picture(model: str, state: Any) -> jax.Array:
    image = jnp.clip(jnp.round(_MODELS[model].background(state)), 0, 255)
    return jnp.moveaxis(image.astype(jnp.uint8), 0, -1)
