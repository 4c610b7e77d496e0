"""Checks on stored values: kernels trust their arguments, and a model file may be damaged."""

import reprlib
from collections.abc import Sequence

import numpy as np


def check_value(is_valid: object, name: str, value: object, expected: str) -> None:
    """Raise a ValueError that names the field, its `value` and what was `expected`."""
    if not is_valid:
        raise ValueError(f"{name} is {reprlib.repr(value)}; expected {expected}.")


def check_range(name: str, value: float, low: float, high: float) -> None:
    """Raise a ValueError unless ``low <= value <= high``, which NaN is not."""
    check_value(low <= value <= high, name, value, f"a value from {low:g} to {high:g}")


def check_shape(name: str, array: np.ndarray, expected: Sequence[int]) -> None:
    if array.shape != tuple(expected):
        raise ValueError(f"{name} has shape {array.shape}; expected {tuple(expected)}.")
