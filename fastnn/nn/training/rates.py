"""What `rates=` leaves to be trained, and how fast."""

import functools
from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

from fastnn import arguments
from fastnn.plan.network import BatchNorm, Network, Whitening
from fastnn.plan.parameters import Segment, Slot

RatesLike = Mapping[str, float] | Mapping[int, float] | None


class Rates(NamedTuple):
    """With no `segments`, all are trained alike.

    `norms` are those whose statistics stay, and `frozen` the keys of the parameters that do.
    """

    segments: tuple[Segment, ...] | None = None
    norms: tuple[BatchNorm | Whitening, ...] = ()
    frozen: tuple[str, ...] = ()

    def moving(self, network: Network) -> list[BatchNorm | Whitening]:
        """The norms whose statistics may change."""
        return [n for n in network.norms if n not in self.norms] if self.norms else network.norms

    def frozen_slots(self, network: Network) -> list[Slot]:
        return [network.parameters[key] for key in self.frozen]


EVEN = Rates()


class RatesChecker:
    """Remembers its answers, since each step of a loop asks again."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._resolved = functools.lru_cache(16)(functools.partial(_resolve, network))

    def __call__(self, rates: Any) -> Rates:
        if rates is None:
            return EVEN
        if not isinstance(rates, Mapping):
            raise TypeError(f'rates must be a dict such as {{"0": 0, "2": 0.1}}, got {rates!r}')
        factors = (arguments.number("each of rates", each, "[0, inf)") for each in rates.values())
        return self._resolved(*zip(map(self._key, rates), factors)) if rates else EVEN

    def _key(self, key: Any) -> str:
        if isinstance(key, str):
            return key
        if isinstance(key, bool) or not isinstance(key, Integral):
            raise TypeError(f'a key of rates must be that of a layer, such as "0", got {key!r}')
        count = int(self._network.layers[-1].key.partition(".")[0]) + 1
        return str(key + count if -count <= int(key) < 0 else key)


def _resolve(network: Network, *items: tuple[str, float]) -> Rates:
    factors, known = dict(items), [info.key for info in network.layers]
    for key in factors:
        arguments.choice("each key of rates", key, known)
    if len(factors) < len(items):
        raise ValueError(f"rates names a layer twice, in {[key for key, _ in items]}")

    def factor(key: str) -> float | None:
        """That of the innermost layer that has one, and that holds this layer or parameter."""
        while key and key not in factors:
            key = key.rpartition(".")[0]
        return factors.get(key)

    if all(factor(key) is None for key in (*network.parameters, *network.statistics)):
        raise ValueError(
            f"rates names only layers with nothing to train, {list(factors)}; the keys count "
            "activations too, as print(model) shows"
        )
    by_slot = {slot: factor(key) for key, slot in network.parameters.items()}
    rated = [s if (r := by_slot[s.slot]) is None else s._replace(rate=r) for s in network.segments]
    frozen = tuple(key for key, slot in network.parameters.items() if by_slot[slot] == 0)
    if len(frozen) == len(by_slot) > 0:
        raise ValueError("rates freezes every parameter, which leaves nothing to train")
    norms = tuple(norm for norm in network.norms if factor(norm.key) == 0)
    return Rates(tuple(each for each in rated if each.rate), norms, frozen)
