"""What the networks are trained to give, and the way from their outputs back to predictions."""

from fastnn.sklearn.targets.base import Target
from fastnn.sklearn.targets.classes import Classes, distinct
from fastnn.sklearn.targets.numbers import Numbers

__all__ = ["Classes", "Numbers", "Target", "distinct"]
