"""Differences between scores that are only rounding, which a test of their sign would take for an effect."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

DOUBLE_ROUNDING = 1e-12  # Of a value's size. It allows for long sums.


def is_constant(values: ArrayLike) -> bool:
    """Whether the values, without any NaN, differ in nothing but the last bits of a float64 or a float32."""
    known = np.asarray(values, dtype=float)
    if not len(known := known[~np.isnan(known)]):
        return True
    size = float(np.abs(known).max())
    with np.errstate(over="ignore"):
        are_singles = (known.astype(np.float32) == known).all()
    return bool(np.ptp(known) <= (2 * float(np.spacing(np.float32(size))) if are_singles else DOUBLE_ROUNDING * size))


def differences(first: NDArray, second: NDArray) -> NDArray:
    """`first` less `second`, with 0 where they differ by rounding alone. A NaN stays one."""
    are_equal = is_constant([first, second]) or np.isclose(first, second, rtol=DOUBLE_ROUNDING, atol=0)
    return (first - second) * ~np.asarray(are_equal)
