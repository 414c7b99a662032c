"""The normalization layers. Each takes `(rows, width)` to the same shape."""

from dataclasses import KW_ONLY, dataclass

from fastnn import arguments
from fastnn.pickles import Picklable

__all__ = [
    "BatchNorm", "BatchRenorm", "BatchWhitening", "GroupNorm", "InstanceNorm", "LayerNorm",
    "RMSNorm",
]  # fmt: skip

MAX_WHITENING_GROUP = 64
MAX_WHITENING_ITERATIONS = 30


def check_group_size(size: int) -> None:
    if size == 1:
        raise ValueError(
            "a norm over a group of one value would erase the signal; "
            "use fewer groups or more features"
        )


def check_groups(groups: int, channels: int) -> None:
    if channels % groups:
        raise ValueError(f"{channels} channels cannot be cut into {groups} equal groups")


@dataclass(frozen=True)
class _AcrossBatch(Picklable):
    """A norm over the batch's rows, which stores statistics for inference."""

    num_features: int
    eps: float = 1e-5
    momentum: float = 0.1
    affine: bool = True

    def __post_init__(self) -> None:
        arguments.integer_fields(self, num_features=1)
        arguments.flag_fields(self)
        arguments.number("eps", self.eps, "(0, inf)")
        arguments.number("momentum", self.momentum, "[0, 1]")

    @property
    def width(self) -> int:
        return self.num_features


@dataclass(frozen=True)
class BatchNorm(_AcrossBatch):
    """`y = (x - mean) / sqrt(var + eps) * weight + bias` for each column of `(rows, num_features)`.

    Training uses the batch's mean and biased variance, and moves the stored statistics toward the
    batch's by `momentum`. Inference uses the stored ones. `affine=False` drops weight and bias.
    With `ghost_size`, training cuts the batch evenly into runs of at least that many rows, and
    normalizes each on its own; the stored statistics still follow the whole batch.
    """

    _: KW_ONLY
    ghost_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ghost_size is not None:
            arguments.integer_fields(self, ghost_size=2)


@dataclass(frozen=True)
class BatchRenorm(_AcrossBatch):
    """Batch norm on `(rows, num_features)` that trains as it will infer (Ioffe, 2017).

    `y = ((x - mean) / std * r + d) * weight + bias`, where the constants `r` and `d` turn the
    batch's statistics into the stored ones, within `[1 / r_max, r_max]` and `±d_max`. It is plain
    batch norm for `warmup` batches, and those limits open in a line over as many more.
    """

    momentum: float = 0.01
    _: KW_ONLY
    r_max: float = 3.0
    d_max: float = 5.0
    warmup: int = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.number("r_max", self.r_max, "[1, inf)")
        arguments.number("d_max", self.d_max, "[0, inf)")
        arguments.integer_fields(self, warmup=0)


@dataclass(frozen=True)
class BatchWhitening(_AcrossBatch):
    """Decorrelates each run of `group_size` columns of `(rows, num_features)` (IterNorm).

    `y = (x - mean) @ W * weight + bias`, where `W` approaches the covariance to the power of -1/2
    as `iterations` grows. The last group may be smaller. The mean and `W` are stored for inference.
    """

    _: KW_ONLY
    group_size: int = 16
    iterations: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.integer_fields(self, group_size=1, iterations=1)
        arguments.number("group_size", self.group_size, f"[1, {MAX_WHITENING_GROUP}]")
        arguments.number("iterations", self.iterations, f"[1, {MAX_WHITENING_ITERATIONS}]")


class _WithinRow(Picklable):
    """A norm over runs of each row."""

    features: int
    eps: float | None

    def _check(self, *sizes: str) -> None:
        arguments.integer_fields(self, **dict.fromkeys(sizes, 1))
        arguments.flag_fields(self)
        if self.eps is not None or not isinstance(self, RMSNorm):
            arguments.number("eps", self.eps, "(0, inf)")

    @property
    def width(self) -> int:
        return self.features


@dataclass(frozen=True)
class LayerNorm(_WithinRow):
    """`y = (x - mean) / sqrt(var + eps) * weight + bias`, over each row of `(rows, features)`."""

    features: int
    eps: float = 1e-5
    elementwise_affine: bool = True
    bias: bool = True

    def __post_init__(self) -> None:
        self._check("features")
        check_group_size(self.features)


@dataclass(frozen=True)
class RMSNorm(_WithinRow):
    """`y = x / sqrt(mean(x**2) + eps) * weight`, over each row of `(rows, features)`.

    An `eps` of None is the machine epsilon of the model's dtype.
    """

    features: int
    eps: float | None = None
    elementwise_affine: bool = True

    def __post_init__(self) -> None:
        self._check("features")
        check_group_size(self.features)


@dataclass(frozen=True)
class GroupNorm(_WithinRow):
    """Layer norm over each of `groups` equal runs of the columns of `(rows, features)`."""

    groups: int
    features: int
    eps: float = 1e-5
    affine: bool = True

    def __post_init__(self) -> None:
        self._check("groups", "features")
        check_groups(self.groups, self.features)
        check_group_size(self.features // self.groups)


@dataclass(frozen=True)
class InstanceNorm(_WithinRow):
    """Normalizes each channel of each row of `(rows, channels * length)` over its `length` values.

    With `affine`, each channel has one weight and one bias.
    """

    channels: int
    length: int
    eps: float = 1e-5
    affine: bool = False

    def __post_init__(self) -> None:
        self._check("channels", "length")
        check_group_size(self.length)

    @property
    def width(self) -> int:
        return self.channels * self.length


BatchLayer = BatchNorm | BatchRenorm | BatchWhitening
RowLayer = LayerNorm | RMSNorm | GroupNorm | InstanceNorm
NormLayer = BatchLayer | RowLayer
