"""The errors that are particular to fastnn. Bad arguments raise `ValueError` or `TypeError`."""


class DivergenceError(ArithmeticError):
    """Training reached NaN or infinity. The model is back at a recent finite state."""


class DeviceError(RuntimeError):
    """A GPU is missing, unusable or out of memory. The message says what to do."""
