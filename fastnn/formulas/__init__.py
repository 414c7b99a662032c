"""Scalar maths, written once for both devices. A back end owns only the loops around it."""
