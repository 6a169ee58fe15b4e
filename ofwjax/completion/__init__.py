"""Online matrix completion: drifting matrices, the gaps in tables of series, and ratings."""

from ofwjax.completion.gaps.filler import Filler, fill
from ofwjax.completion.job import Report, complete
from ofwjax.completion.model import Predictions, RatingModel
from ofwjax.completion.tracking import Tracked, TrackState, track

__all__ = [
    "Filler",
    "Predictions",
    "RatingModel",
    "Report",
    "TrackState",
    "Tracked",
    "complete",
    "fill",
    "track",
]
