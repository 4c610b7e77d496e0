"""Highlights on the image: rows of the table, a preview, and uncertain areas."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from napari_o2p.images.tiles import Slices, expand_slices, get_slices_shape, make_full_slices
from napari_o2p.learning.exploration import UNCERTAINTY_PATCH_SIZE, find_uncertain_points
from napari_o2p.widgets.logic.predictions import Prediction
from napari_o2p.widgets.logic.result_layers import HIGHLIGHT_ROLE, make_highlight_layer
from napari_o2p.widgets.logic.state import SessionState
from napari_o2p.widgets.logic.tasks import Task


class Highlighter:
    """All highlights share one layer, cropped to them. `row` is the highlighted row, or None."""

    def __init__(self, state: SessionState) -> None:
        self._state = state
        state.image_changed.connect(self.reset_state)
        self._uncertain_points: list[np.ndarray] = []
        self.row: int | None = None

    def reset_state(self) -> None:
        """Forget what belongs to the previous result."""
        self._uncertain_points, self.row = [], None
        self.clear_highlight()

    def _get_label_image(self, prediction: Prediction) -> np.ndarray:
        target = prediction.target
        layer = target.image.results.layers_by_role.get(
            target.job_view.get_table_role(prediction.result)
        )
        if layer is None:
            raise ValueError("The layer of this result was removed. Press Segment.")
        return layer.data.reshape(prediction.result.image.label_shape)

    def _get_frame_columns(self) -> list[np.ndarray]:
        """Return the columns of the table that give each row's index along the stack axes."""
        stack_axes = self._state.require_prediction().result.image.stack_axes
        return [
            x
            for name, x in self._state.object_table.items()
            if name.startswith("plane") and stack_axes
        ]

    def highlight_rows(self, rows: Sequence[int], centre_view: bool = False) -> None:
        """Highlight the objects of the table's `rows`, and optionally centre the view on them."""
        prediction, rows = self._state.require_prediction(), list(rows)
        labels, origin, frame_columns = (
            self._get_label_image(prediction),
            prediction.target.origin,
            self._get_frame_columns(),
        )
        mask = np.zeros(labels.shape, bool)
        frame_indices = np.column_stack(
            [np.zeros(len(rows), int), *(x[rows] for x in frame_columns)]
        )[:, 1:]
        for frame_index in (
            np.unique(frame_indices, axis=0)
            if frame_columns
            else [frame_indices[0] if rows else ()]
        ):
            index = tuple(np.subtract(frame_index, origin[: len(frame_columns)]).astype(int))
            selected_ids = self._state.object_table["index"][rows][
                (frame_indices == frame_index).all(axis=1)
            ]
            mask[index] = np.isin(labels[index], selected_ids)
        self.row = rows[0] if len(rows) == 1 else None
        slices = self.highlight_mask(mask, origin)
        if centre_view and slices is not None:
            centre = [(part.start + part.stop - 1) // 2 for part in slices]
            self._state.image.source.centre_view(
                self._state.viewer, centre, max(get_slices_shape(slices)[-2:])
            )
        self._state.changed.emit()

    def highlight_at_position(self, position: Sequence[float]) -> None:
        """Highlight the row of the object at a position in the viewer."""
        if (prediction := self._state.prediction) is None or not self._state.object_table:
            return
        labels, point = (
            self._get_label_image(prediction),
            self._state.image.source.world_to_pixel(self._state.viewer, position),
        )
        local_point = point - prediction.target.origin
        if np.all((local_point >= 0) & (local_point < labels.shape)):
            is_match = self._state.object_table["index"] == labels[tuple(local_point)]
            for column, frame_index in zip(self._get_frame_columns(), point, strict=False):
                is_match &= column == frame_index
            self.highlight_rows(np.flatnonzero(is_match)[:1].tolist())

    def highlight_mask(self, mask: np.ndarray, origin: Sequence[int]) -> Slices | None:
        """Highlight a mask that starts at `origin` of the current image. Return its bounds."""
        if not mask.any():
            self.clear_highlight()
            return None
        box = get_bounding_slices(mask)
        slices = tuple(slice(x.start + n, x.stop + n) for x, n in zip(box, origin, strict=True))
        highlight = make_highlight_layer(HIGHLIGHT_ROLE, mask[box], opacity=0.7)
        highlight.state["visible"] = True
        self._state.image.show_layer(slices, highlight)
        return slices

    def clear_highlight(self) -> None:
        image = self._state.images.current_image
        layer = image.results.layers_by_role.get(HIGHLIGHT_ROLE) if image else None
        if layer is not None and layer.visible:
            layer.visible = False

    def go_to_uncertain_point(self) -> None:
        """Circle the next uncertain area, and centre the view on it."""
        state, prediction = self._state, self._state.require_prediction()
        image, layer = prediction.target.image, state.annotation_layer
        annotations_spec = (
            None
            if layer is None
            else image.source.make_labels_spec(layer).with_slices(prediction.target.slices)
        )

        def show_next_point(points: Any) -> None:
            self._uncertain_points = list(points)
            if not self._uncertain_points:
                raise ValueError("The model is confident about every unannotated pixel in view.")
            point = self._uncertain_points.pop(0) + prediction.target.origin
            centre = tuple(slice(n, n + 1) for n in point)
            box = expand_slices(
                centre,
                [0] * (len(point) - 2) + [UNCERTAINTY_PATCH_SIZE + 2] * 2,
                image.source.shape,
            )
            offsets = np.ogrid[box[-2:]]
            ring = (
                np.abs(
                    np.hypot(offsets[0] - point[-2], offsets[1] - point[-1])
                    - UNCERTAINTY_PATCH_SIZE
                )
                < 1
            )
            image.source.centre_view(state.viewer, point, UNCERTAINTY_PATCH_SIZE / 2)
            self.highlight_mask(ring.reshape(get_slices_shape(box)), [part.start for part in box])
            state.runner.set_message(
                "The model is uncertain inside the circle. Annotate what is there."
            )

        def find_points() -> np.ndarray:
            annotations = (
                None if annotations_spec is None else np.asarray(annotations_spec.read_labels())
            )
            return find_uncertain_points(prediction.result.confidence, annotations)

        if self._uncertain_points:
            show_next_point(self._uncertain_points)
        else:
            state.runner.submit_task(Task("Looking", find_points, show_next_point))


def get_bounding_slices(mask: np.ndarray) -> Slices:
    """Return the bounding box of a mask that is not empty."""
    slices = list(make_full_slices(mask.shape))
    for axis in range(mask.ndim):
        other_axes = tuple(n for n in range(mask.ndim) if n != axis)
        nonzero_indices = np.flatnonzero(mask[tuple(slices)].any(axis=other_axes))
        slices[axis] = slice(int(nonzero_indices[0]), int(nonzero_indices[-1]) + 1)
    return tuple(slices)
