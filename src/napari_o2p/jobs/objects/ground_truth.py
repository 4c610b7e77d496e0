"""Annotated objects, and the classes of their pixels."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy
import skimage
from scipy import sparse

from napari_o2p.images.tiles import Slices, expand_slices
from napari_o2p.regions import Atoms, renumber_labels

UNKNOWN, BACKGROUND, FIRST_OBJECT = 0, 1, 2  # in `GroundTruth.labels`
BODY, OUTLINE, CORE = 2, 3, 4  # with UNKNOWN and BACKGROUND, the classes of pixels
# The fraction of an object's depth at which its core begins. Cores of touching objects are then
# well separated, even where no boundary is visible.
CORE_DEPTH = 0.45
MAX_SECTION_THICKNESS = 3  # consecutive annotated slices that still count as one section
MIN_SECTION_AREA_RATIO = 8  # of each such slice's annotated area to their squared count
SECTION_DEPTH_RATIO = 0.6  # how far an object extends from its section, per root of its area
MIN_COMPONENT_FRACTION = 0.05  # of the largest component with that value; smaller ones are specks
HOLLOW_SAMPLE_COUNT, MAX_HOLLOW_FRACTION = 20, 0.8  # of the objects in a complete mask
MAX_OUTLINE_HALF_WIDTH = 3  # pixels; a thicker ring is an object, and not an outline


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """`labels` holds UNKNOWN, BACKGROUND, and objects from FIRST_OBJECT, which have `classes`.

    In a volume, annotations may lie on single slices of any orientation. The adjacent slices are
    then unknown, while pixels adjacent to an object within its slice are outside it.
    """

    labels: np.ndarray
    classes: np.ndarray

    @property
    def object_areas(self) -> np.ndarray:
        return np.bincount(self.labels.ravel(), minlength=2)[2:]

    @cached_property
    def bounding_boxes(self) -> list[Slices]:
        return scipy.ndimage.find_objects(self.labels)[1:]

    @cached_property
    def planar_mask(self) -> np.ndarray:
        """(ndim, *shape): for each axis, the object pixels that are annotated on a single slice."""
        return find_planar_annotations(self.labels) & (self.labels > BACKGROUND)

    @cached_property
    def is_section(self) -> np.ndarray:
        """Whether each object is annotated on single slices only."""
        planar_counts = np.bincount(
            self.labels[self.planar_mask.any(axis=0)], minlength=len(self.classes) + 2
        )
        return planar_counts[2:] > 0.5 * self.object_areas

    @cached_property
    def annotated_mask(self) -> np.ndarray | None:
        """The annotated slices if most objects are sections, and else None."""
        if not len(self.classes) or self.is_section.mean() < 0.5:
            return None
        is_annotated = np.zeros(self.labels.shape, bool)
        for axis, is_planar in enumerate(self.planar_mask):
            other_axes = tuple(np.delete(range(is_planar.ndim), axis))
            object_areas = np.sum(self.labels > BACKGROUND, other_axes, keepdims=True)
            is_annotated |= is_planar.sum(other_axes, keepdims=True) > 0.5 * object_areas
        return is_annotated & ~self._find_repeated_sections()

    def _find_repeated_sections(self) -> np.ndarray:
        """Return a mask of where other slices probably intersect the object of a section."""
        labels = self.labels
        is_shadowed, is_repeated = np.zeros((2, *labels.shape), bool)
        for index in np.argsort(-self.object_areas, kind="stable").tolist():
            box = self.bounding_boxes[index]
            inside = labels[box] == index + FIRST_OBJECT
            axis = int(np.argmin(inside.shape))
            if inside.shape[axis] > MAX_SECTION_THICKNESS:
                continue
            if is_shadowed[box][inside].mean() > 0.5:
                is_repeated[box] |= inside
                continue
            shadow = inside.any(axis, keepdims=True)
            margin = int(SECTION_DEPTH_RATIO * np.sqrt(shadow.sum())) * (np.arange(3) == axis)
            is_shadowed[expand_slices(box, margin, labels.shape)] |= shadow
        return is_repeated | (is_shadowed & (labels == UNKNOWN))

    @cached_property
    def pixel_counts(self) -> np.ndarray:
        """The number of pixels with each value of `labels`, within `annotated_mask`."""
        labels = (
            self.labels.ravel() if self.annotated_mask is None else self.labels[self.annotated_mask]
        )
        return np.bincount(labels, minlength=len(self.classes) + 2)

    def restrict_to_slices(self, slices: Slices) -> GroundTruth:
        """Return a copy with only the background in `slices`, and the objects centred there.

        An object's centre is its median pixel in raster order, which always lies on the object.
        """
        is_inner = np.zeros(self.labels.shape, bool)
        is_inner[slices] = True
        is_owned = np.zeros(len(self.classes), bool)
        for index, box in enumerate(self.bounding_boxes):
            inner_flags = is_inner[box][self.labels[box] == index + FIRST_OBJECT]
            is_owned[index] = inner_flags[len(inner_flags) // 2]
        object_labels = np.where(is_owned, np.cumsum(is_owned) + BACKGROUND, UNKNOWN)
        labels = np.append([UNKNOWN, BACKGROUND], object_labels).astype(np.int32)[self.labels]
        labels[(labels == BACKGROUND) & ~is_inner] = UNKNOWN
        return GroundTruth(labels, self.classes[is_owned])

    def count_atom_pixels(self, atoms: Atoms) -> sparse.csr_array:
        """Return the (atoms, labels) `pixel_counts` within each atom."""
        label_count = len(self.pixel_counts)
        labels = (
            self.labels
            if self.annotated_mask is None
            else np.where(self.annotated_mask, self.labels, label_count)
        )
        return atoms.count_overlaps(labels, label_count + 1)[:, :label_count]

    def find_boundaries(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a mask of the objects' outermost pixels, and for each unknown pixel the label of
        an adjacent object, or 0."""
        labels = self.labels
        outline, adjacent_labels = np.zeros(labels.shape, bool), np.zeros_like(labels)
        for axis, is_planar in enumerate(self.planar_mask):
            ahead, behind = (np.s_[:,] * axis + (crop,) for crop in (np.s_[1:], np.s_[:-1]))
            for current, neighbour in ((ahead, behind), (behind, ahead)):
                is_boundary = (
                    (labels[current] > BACKGROUND)
                    & (labels[current] != labels[neighbour])
                    & ~is_planar[current]
                )
                outline[current] |= is_boundary
                np.copyto(
                    adjacent_labels[neighbour],
                    labels[current],
                    where=is_boundary & (labels[neighbour] == UNKNOWN),
                )
        return outline, adjacent_labels

    def iterate_distance_maps(
        self, outline: np.ndarray, aspect: Sequence[float], indices: Iterable[int]
    ) -> Iterator[tuple[Slices, np.ndarray]]:
        """Yield the bounding box of each object in `indices`, and its distances from `outline`."""
        for index in indices:
            box = self.bounding_boxes[index]
            inside = self.labels[box] == index + FIRST_OBJECT
            edge = outline[box] & inside
            depth = scipy.ndimage.distance_transform_edt(~edge, aspect) if edge.any() else 1.0
            yield box, depth * inside

    def measure_widths(self, aspect: Sequence[float], max_count: int) -> np.ndarray:
        """Return the diameter of the largest inscribed disc or ball of up to `max_count`
        objects."""
        count = len(self.classes)
        depths = self.iterate_distance_maps(
            self.find_boundaries()[0], aspect, range(0, count, count // max_count + 1)
        )
        return np.array([2 * depth.max() + 2 for _, depth in depths])

    def compute_pixel_classes(
        self, aspect: Sequence[float], thickness: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the class of each pixel, and the adjacent labels of `find_boundaries`.

        The OUTLINE class is ``1 + thickness`` pixels wide.
        """
        classes = np.minimum(self.labels, BODY).astype(np.uint8)
        outline, adjacent_labels = self.find_boundaries()
        for box, depth in self.iterate_distance_maps(outline, aspect, range(len(self.classes))):
            classes[box][depth > CORE_DEPTH * depth.max()] = CORE
            classes[box][(depth > 0) & (depth <= thickness)] = OUTLINE
        classes[outline] = OUTLINE
        return classes, adjacent_labels


def find_planar_annotations(labels: np.ndarray) -> np.ndarray:
    """Return a (ndim, *shape) mask of the annotations of a volume that are, along each axis,
    isolated or confined to a few consecutive slices."""
    is_planar = np.zeros((labels.ndim, *labels.shape), bool)
    for axis in range(labels.ndim if labels.ndim == 3 else 0):
        is_annotated, is_isolated = (
            np.moveaxis(labels != 0, axis, 0),
            np.moveaxis(is_planar[axis], axis, 0),
        )
        is_isolated[...] = is_annotated
        is_isolated[1:] &= ~is_annotated[:-1]
        is_isolated[:-1] &= ~is_annotated[1:]
        areas = is_annotated.sum(axis=(1, 2))
        for (run,) in scipy.ndimage.find_objects(scipy.ndimage.label(areas)[0]):
            thickness = run.stop - run.start
            if (
                thickness <= min(MAX_SECTION_THICKNESS, len(areas) - 1)
                and areas[run].min() > MIN_SECTION_AREA_RATIO * thickness**2
            ):
                is_isolated[run] = is_annotated[run]
    return is_planar


def label_connected_components(instances: np.ndarray) -> np.ndarray:
    """Label each connected component of each value, except for specks."""
    renumbered = renumber_labels(instances)[1]
    components, component_count = skimage.measure.label(renumbered, return_num=True)
    if component_count == renumbered.max() or renumbered.max() == 1:
        return components
    areas, component_labels = (
        np.bincount(components.ravel()),
        np.zeros(component_count + 1, np.intp),
    )
    component_labels[components] = renumbered
    max_areas = np.zeros(renumbered.max() + 1)
    np.maximum.at(max_areas, component_labels, areas)
    return components * (areas >= MIN_COMPONENT_FRACTION * max_areas[component_labels])[components]


def fill_outlines(labels: np.ndarray, is_complete: bool) -> None:
    """Fill, in place, the closed outlines that enclose no annotation.

    If `is_complete`, a hole is background, so a mask of unfilled outlines raises a ValueError.
    """
    boxes, hollow_count = scipy.ndimage.find_objects(labels)[1:], 0
    for label, box in enumerate(boxes[: HOLLOW_SAMPLE_COUNT if is_complete else None], 2):
        crop = labels[box].squeeze()
        if crop.ndim < 2 or min(crop.shape) < 3:
            continue
        inside = crop == label
        regions = scipy.ndimage.label(np.pad(~inside, 1, constant_values=True))[0]
        holes = np.maximum(regions - 1, 0)[(np.s_[1:-1],) * crop.ndim]  # the exterior is 1
        if not holes.any():
            continue
        is_empty = np.bincount(holes.ravel(), crop.ravel() > int(is_complete)) == 0
        large_hole_count = int(
            np.sum(is_empty[1:] & (np.bincount(holes.ravel())[1:] > inside.sum() / 4))
        )
        if scipy.ndimage.binary_erosion(inside, iterations=MAX_OUTLINE_HALF_WIDTH).any():
            large_hole_count = 0
        hollow_count += large_hole_count > 0
        if (large_hole_count > 1 and not is_complete) or (
            is_complete
            and hollow_count > MAX_HOLLOW_FRACTION * min(len(boxes), HOLLOW_SAMPLE_COUNT)
        ):
            raise ValueError(
                "The objects are only outlined. Fill each one in, with its own value where they "
                "touch. If they are real rings, annotate their holes with a value for background."
            )
        if not is_complete:
            crop[(holes > 0) & is_empty[holes]] = label
