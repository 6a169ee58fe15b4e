"""Background extraction from a fixed camera's video."""

from ofwjax.background.extractor import Extraction, Extractor, extract
from ofwjax.background.masks import Score, clean_up, score
from ofwjax.background.scene import scene

__all__ = ["Extraction", "Extractor", "Score", "clean_up", "extract", "scene", "score"]
