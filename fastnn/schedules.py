"""Learning rates that change with each step. Pass one as an optimizer's `lr`.

A model counts a schedule's steps from when it first trained with it, or with an equal one.
"""

from dataclasses import dataclass, fields
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from fastnn import arguments
from fastnn.cache import lazy
from fastnn.pickles import Picklable

__all__ = ["Cosine", "Exponential", "Schedule", "Step"]


@dataclass(frozen=True)
class Schedule(Picklable):
    """The base of schedules. `schedule(step)` is the rate at a step from 0, or at many."""

    lr: float
    _public_module = "fastnn.schedules"

    def __post_init__(self) -> None:
        arguments.number("lr", self.lr, "(0, inf)")

    def __call__(self, step: ArrayLike) -> np.ndarray:
        raise NotImplementedError

    @lazy
    def identity(self) -> str:
        """What a model, and its file, know this schedule and every equal one by."""
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        options = (f"{k}={float(v) if isinstance(v, Real) else v!r}" for k, v in values)
        return f"{type(self).__name__}({', '.join(options)})"


@dataclass(frozen=True)
class Step(Schedule):
    """`lr * gamma ** (step // step_size)`."""

    step_size: int
    gamma: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.integer("step_size", self.step_size)
        arguments.number("gamma", self.gamma, "(0, 1]")

    def __call__(self, step: ArrayLike) -> np.ndarray:
        return self.lr * np.float_power(self.gamma, np.floor_divide(step, self.step_size))


@dataclass(frozen=True)
class Exponential(Schedule):
    """`lr * gamma ** step`."""

    gamma: float

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.number("gamma", self.gamma, "(0, 1]")

    def __call__(self, step: ArrayLike) -> np.ndarray:
        return self.lr * np.float_power(self.gamma, step)


@dataclass(frozen=True)
class Cosine(Schedule):
    """Rises in a line to `lr` over `warmup` steps, then falls by half a cosine to `final_lr`.

    `steps` is the whole length, warm-up included. After it the rate stays at `final_lr`.
    """

    steps: int
    warmup: int = 0
    final_lr: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if arguments.integer("warmup", self.warmup, 0) >= arguments.integer("steps", self.steps):
            raise ValueError(f"warmup must be less than steps, {self.steps}; got {self.warmup}")
        arguments.number("final_lr", self.final_lr, f"[0, {self.lr}]")

    def __call__(self, step: ArrayLike) -> np.ndarray:
        step = np.asarray(step)
        left = np.clip((self.steps - step) / (self.steps - self.warmup), 0, 1)
        # This form of (1 + cos) / 2 stays above 0 until the very end.
        falling = self.final_lr + (self.lr - self.final_lr) * np.sin(np.pi / 2 * left) ** 2
        return np.where(step < self.warmup, self.lr * (step + 1) / max(self.warmup, 1), falling)[()]
