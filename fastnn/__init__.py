"""Fast feed-forward neural networks on Numba kernels."""

from fastnn import ops, schedules
from fastnn.cpu.runtime.team import get_num_threads, set_num_threads
from fastnn.errors import DeviceError, DivergenceError
from fastnn.formulas import activations as _activations
from fastnn.formulas import losses as _losses
from fastnn.formulas import optimizers as _optimizers
from fastnn.formulas import rows as _row_losses
from fastnn.formulas.activations import *  # noqa: F403
from fastnn.formulas.custom import Activation, Loss
from fastnn.formulas.losses import *  # noqa: F403
from fastnn.formulas.optimizers import *  # noqa: F403
from fastnn.formulas.rows import *  # noqa: F403
from fastnn.layers import inputs as _input_layers
from fastnn.layers import norms as _norm_layers
from fastnn.layers.inputs import *  # noqa: F403
from fastnn.layers.linear import Constants, Dropout, Linear, Residual
from fastnn.layers.norms import *  # noqa: F403
from fastnn.migration import paths as _paths
from fastnn.nn import ensemble as _ensemble
from fastnn.nn import fixed_layers as _fixed_layers
from fastnn.nn.checkpoints import Checkpoint, load
from fastnn.nn.data.terms import Term
from fastnn.nn.ensemble import *  # noqa: F403
from fastnn.nn.fixed_layers import *  # noqa: F403
from fastnn.nn.mlp import mlp
from fastnn.nn.model import Sequential
from fastnn.nn.recorder import Recorder
from fastnn.nn.training.history import History
from fastnn.pickles import _restore as _restore

__version__ = "0.2.0"

__all__ = [
    "Activation",
    "Checkpoint",
    "Constants",
    "DeviceError",
    "DivergenceError",
    "Dropout",
    "History",
    "Linear",
    "Loss",
    "Recorder",
    "Residual",
    "Sequential",
    "Term",
    "get_num_threads",
    "load",
    "mlp",
    "ops",
    "schedules",
    "set_num_threads",
]
__all__ += _activations.__all__
__all__ += _ensemble.__all__
__all__ += _input_layers.__all__
__all__ += _fixed_layers.__all__
__all__ += _norm_layers.__all__
__all__ += _losses.__all__
__all__ += _row_losses.__all__
__all__ += _optimizers.__all__

_paths.install(estimators=False)
