"""Models that train and predict together."""

from fastnn.nn.ensemble.model import Ensemble

__all__ = ["Ensemble"]
