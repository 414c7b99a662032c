"""The maths of the layers that learn how to read the inputs."""

from fastnn.formulas.elementary import Real, formula


@formula
def penalized(gradient: Real, parameter: Real, l1: Real) -> Real:
    """With the slope of `l1 * abs(parameter)`, which is 0 at 0 and so in all padding."""
    zero = type(parameter)(0)
    return gradient + (l1 if parameter > zero else -l1 if parameter < zero else zero)
