"""Stand-ins for the instructions that only a table's gradient uses."""

import numpy as np

from tests.cuda.simulator import memory
from tests.cuda.stand_ins import plain_stand_in


@plain_stand_in(r"^red\.global\.add\.u64 ")
def _add(address, value):
    memory.view(address, np.int64, 1)[:] += value


@plain_stand_in(r"^atom\.global\.exch\.b64 ")
def _exchange(address, value):
    element = memory.view(address, np.int64, 1)
    old, element[0] = element.item(), value
    return old
