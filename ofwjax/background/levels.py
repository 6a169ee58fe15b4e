"""Map frames of any bit depth to the 256 grey levels that the model works in."""

import math

import numpy as np

_SAMPLE_SIDE = 128  # a grid of about this many rows and columns shows a frame's range


class Levels:
    """Convert a clip's frames to uint8 in order, each from itself and the earlier ones only.

    A file's dtype says little about its range: a 16-bit image may hold 10-bit values, or a thermal
    camera's narrow band at a large offset. So the range is measured, and it is kept for as long as
    it suits the frames. To the model a new range is a change of lighting, which it follows at once.

    >>> Levels()(np.uint16([[0, 40, 400, 1000, 1023]]))
    array([[  0,  10, 100, 250, 255]], dtype=uint8)
    """

    def __init__(self) -> None:
        self._black, self._span = 0.0, math.inf

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        if frame.dtype == np.uint8:
            return frame
        values = _sample(frame)
        low, high = np.percentile(values, [0.5, 99.5])
        if low == high:
            low, high = values.min(), values.max()
        black, span = _range_for(low, high, values.max())
        covered = self._black <= low and high <= self._black + self._span
        if not (covered and self._span / 4 < span < 1.5 * self._span):
            self._black, self._span = black, span
        levels = np.subtract(frame, self._black, dtype=np.float64)
        levels *= 256 / self._span
        # Unlike `clip`, `fmax` makes NaN black.
        return np.fmin(np.fmax(levels, 0, out=levels), 255, out=levels).astype(np.uint8)


def _sample(frame: np.ndarray) -> np.ndarray:
    """Some values of the frame, without the extremes that mark dead pixels and empty borders."""
    rows, columns = (max(side // _SAMPLE_SIDE, 1) for side in frame.shape[:2])
    values = frame[::rows, ::columns].astype(np.float64)
    values = values[np.isfinite(values)]
    if not values.size:
        return np.zeros(1)
    inner = values[(values > values.min()) & (values < values.max())]
    return inner if inner.size and np.ptp(inner) else values


def _range_for(low: float, high: float, peak: float) -> tuple[float, float]:
    """The black level and the span for a frame whose values lie mostly from `low` to `high`."""
    full_scale = 2.0 ** math.ceil(math.log2(peak)) if peak > 0 else 1.0
    spread = high - low
    if spread > 2**14:  # a dim 16-bit picture is far more common than a 15-bit one
        full_scale = max(full_scale, 2.0**16)
    # Values that fill a bit depth keep their top eight bits, so the picture looks as it should.
    if not spread or (low >= 0 and spread > full_scale / 4):
        return 0.0, full_scale
    # A narrow band is stretched, with room on both sides for darker and brighter objects.
    return low - spread / 4, 1.5 * spread
