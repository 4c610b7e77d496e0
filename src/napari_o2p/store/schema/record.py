"""The base of all records, and the records of linear models and networks."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from pydantic import BaseModel, ConfigDict

from napari_o2p.learning.linear import LinearModel
from napari_o2p.learning.network import Network


class Record(BaseModel):
    """Plain data that mirrors the attributes of `target_class`, and can build an instance."""

    model_config = ConfigDict(
        arbitrary_types_allowed=True, extra="forbid", from_attributes=True, defer_build=True
    )
    target_class: ClassVar[Callable[..., Any]]

    def build_object(self) -> Any:
        # `method` is only the discriminator of a union of records.
        return type(self).target_class(
            **{name: build_value(value) for name, value in self if name != "method"}
        )


def build_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(build_value, value))
    return value.build_object() if isinstance(value, Record) else value


def check_version(name: str, version: int, supported_version: int | None) -> None:
    if version != supported_version:
        raise ValueError(
            f"it needs version {version} of the feature {name!r}, which this release does not "
            "have. If it comes from a newer release, upgrade napari-o2p"
        )


class LinearRecord(Record):
    target_class = LinearModel
    weights: np.ndarray
    bias: np.ndarray


class NetworkRecord(Record):
    target_class = Network
    first: np.ndarray
    second: np.ndarray
    last: np.ndarray
