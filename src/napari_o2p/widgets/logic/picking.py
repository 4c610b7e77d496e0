"""The object under a click, with the picker of the last frame cached."""

from collections.abc import Callable
from typing import Any

import numpy as np

import napari_o2p as o2p
from napari_o2p.images.tiles import Slices
from napari_o2p.widgets.logic.open_image import OpenImage
from napari_o2p.widgets.logic.schemes import BACKGROUND

MIN_OBJECT_DIAMETER = 3.0  # pixels

# Takes the annotations of a frame, points inside the object and points outside it.
type PickFunction = Callable[[np.ndarray, list[Any], list[Any]], np.ndarray]


class PickerCache:
    """Keeps one `ObjectPicker`, and the object size of the last annotated frame."""

    def __init__(self) -> None:
        self._object_size: float | None = None
        self._key: Any = None
        self._picker: Any = None

    def make_pick_function(self, image: OpenImage, slices: Slices, model: Any) -> PickFunction:
        """Return a function that a worker can call to get a mask in the frame `slices`."""
        channel_names = model.inputs.channel_names if model else None
        read_spec = image.make_read_spec(channel_names or ()).with_slices(slices)

        def pick_object(annotations: np.ndarray, inside: list[Any], outside: list[Any]) -> Any:
            size = self._object_size = estimate_object_diameter(annotations) or self._object_size
            key = (image, slices, read_spec.layout, model, size)
            if self._key != key:
                self._picker = o2p.ObjectPicker(
                    read_spec.read_frame(), model=model, object_size=size
                )
                self._key = key
            return self._picker.pick(inside, outside)

        return pick_object


def estimate_object_diameter(annotations: np.ndarray) -> float | None:
    """Return the median diameter of the annotated objects, each in its widest slice."""
    max_areas: dict[int, int] = {}
    for pixels in annotations.reshape(-1, annotations.shape[-2] * annotations.shape[-1]):
        values, areas = np.unique(pixels[pixels > BACKGROUND], return_counts=True)
        for value, area in zip(values, areas, strict=True):
            max_areas[value] = max(area, max_areas.get(value, 0))
    if not max_areas:
        return None
    diameter = 2 * float(np.sqrt(np.median(list(max_areas.values())) / np.pi))
    return max(MIN_OBJECT_DIAMETER, diameter)
