"""Whitening by Newton-Schulz iteration (IterNorm; Huang et al., 2019), as tables of small products.

For one group, with `xc` the batch less its mean:

    S = xc.T @ xc / rows + eps * I        t = trace(S)        Y = S / t        Z = I
    repeat:  T = (3 I - Z @ Y) / 2;  Y = Y @ T;  Z = T @ Z
    W = Z / sqrt(t)                       y = xc @ W * weight + bias

`Z` is IterNorm's `P`; this coupled form of the iteration does not amplify rounding errors. All of
these are symmetric, so the backward pass needs no transposes either:

    Q = xc.T @ dy        dbias = dy.sum(0)        dweight = (W * Q).sum(0)
    dZ = Q * weight / sqrt(t),  and the backward table turns dZ into dY
    dS = (dY - I * (sum(dY * Y) + sum(dZ * Z) / 2)) / t
    dx = (dy - dbias / rows) * weight @ W + xc @ (dS + dS.T) / rows

With stored statistics, `dx = dy * weight @ W.T`. A back end keeps `matrices(iterations)` float64
squares for each group from the forward pass to the backward one, and runs the tables on them.
"""

import numpy as np

# What a back end writes before a table, and reads after it. The tables change none of the former.
IDENTITY, Y, Z, DZ, DY = range(5)
_FIRST_FREE = 5

# squares[out] = alpha * squares[left] @ squares[right] + beta * squares[addend]
# `out` may be `addend` but never a factor. With a beta of 0, `addend` is IDENTITY.
PRODUCT = np.dtype(
    [(name, np.int64) for name in ("out", "left", "right", "addend")]
    + [("alpha", np.float64), ("beta", np.float64)]
)


def matrices(iterations: int) -> int:
    return _FIRST_FREE + 3 * iterations + 5


def _iterates(iterations: int) -> tuple[list[int], list[int], list[int]]:
    """Where each iteration's Y, Z and T are. The last Z is the result."""
    y, z, t = (list(range(_FIRST_FREE + i, _FIRST_FREE + 3 * iterations, 3)) for i in range(3))
    return [Y, *y[1:]], [IDENTITY, *z[1:], Z], t


def forward_table(iterations: int) -> np.ndarray:
    """From `IDENTITY` and `Y` to `Z`."""
    y, z, t = _iterates(iterations)
    table = []
    for k in range(iterations):
        table.append((t[k], z[k], y[k], IDENTITY, -0.5, 1.5))
        table.append((z[k + 1], t[k], z[k], IDENTITY, 1.0, 0.0))
        if k + 1 < iterations:
            table.append((y[k + 1], y[k], t[k], IDENTITY, 1.0, 0.0))
    return np.array(table, PRODUCT)


def backward_table(iterations: int) -> np.ndarray:
    """From `DZ`, and all that the forward table left, to `DY`."""
    y, z, t = _iterates(iterations)
    dt, *spare = range(matrices(iterations) - 5, matrices(iterations))
    table = []
    dy, dz = None, DZ
    for k in reversed(range(iterations)):
        new_dy, new_dz = spare[k % 2] if k else DY, spare[2 + k % 2]
        table.append((dt, dz, z[k], IDENTITY, 1.0, 0.0))
        if dy is not None:
            table.append((dt, y[k], dy, dt, 1.0, 1.0))
        table.append((new_dy, z[k], dt, IDENTITY, -0.5, 0.0))
        if dy is not None:
            table.append((new_dy, dy, t[k], new_dy, 1.0, 1.0))
        if k:
            table.append((new_dz, t[k], dz, IDENTITY, 1.0, 0.0))
            table.append((new_dz, dt, y[k], new_dz, -0.5, 1.0))
        dy, dz = new_dy, new_dz
    return np.array(table, PRODUCT)
