"""PyTorch with torch.compile as a contender, in training only."""

import functools

from bench import with_torch

trainer = functools.partial(with_torch.trainer, compiled=True)
