"""The ways in which the default networks are trained. No one of them suits every table."""

from typing import NamedTuple

_PEAK_RATE = 1e-2
_AMPLE_ROWS = 5000  # beyond which the close fit has no dropout


class Style(NamedTuple):
    """What the parameters that are left at "auto" come to. The defaults are the plain style.

    With `l1`, a network trains behind a `Scale` with that penalty, which ends up in its first
    weights. The factors of the ramps start at `ramps`. `epochs` and `batch` are factors.
    """

    widths: tuple[int, ...] = (128, 64, 64)
    dropout: float = 0.05
    muon: bool = False
    rate: float = _PEAK_RATE
    epochs: float = 1.0
    batch: float = 1.0
    decay: float = 0.0
    l1: float = 0.0
    ramps: float = 1.0
    scale_rate: float = 1.0


PLAIN = Style()


def mixed(rows: int) -> list[Style]:
    """A close fit, one that drops most columns, and a short and cautious one."""
    narrow = Style((64, 64, 64), decay=0.1, ramps=2.5)
    muon = narrow._replace(muon=True, rate=0.04, batch=4)
    return [
        muon._replace(dropout=0.05 * (rows < _AMPLE_ROWS), epochs=0.7, l1=0.12 / rows),
        muon._replace(dropout=0.1, epochs=0.5, l1=2.5 / rows, ramps=4),
        narrow._replace(dropout=0.25, rate=0.02, epochs=0.3, l1=1 / rows, scale_rate=2),
    ]
