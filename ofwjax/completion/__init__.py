"""Online matrix completion: the paper's model at any scale, and a predictor of real ratings."""

from ofwjax.completion.job import Report, complete
from ofwjax.completion.model import Predictions, RatingModel
from ofwjax.completion.tracking import Tracked, TrackState, track

__all__ = ["Predictions", "RatingModel", "Report", "TrackState", "Tracked", "complete", "track"]
