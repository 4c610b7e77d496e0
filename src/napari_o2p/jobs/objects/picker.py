"""One object from one click."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import scipy
from scipy import special

from napari_o2p.features.unet import select_shrink
from napari_o2p.images.frames import Frame
from napari_o2p.images.image import Image, as_images
from napari_o2p.images.inputs import AS_TRAINED, InputSpec
from napari_o2p.images.tiles import Slices, compute_bounds, expand_slices, get_slices_shape
from napari_o2p.jobs.model import Model, check_model_type
from napari_o2p.jobs.objects.generalist import load_generalist
from napari_o2p.jobs.objects.model import ObjectModel
from napari_o2p.kernels import parallel
from napari_o2p.kernels.separable import resize_array
from napari_o2p.proposals.clicks import DIAMETERS, STAGE_NAMES, ClickProblem
from napari_o2p.proposals.pretrained_weights import load_pretrained_network
from napari_o2p.proposals.watershed.region_features import compute_equivalent_diameter

WINDOW_RADIUS = {2: 2.2, 3: 1.7}  # by ndim: of the crop around the clicks, in diameters
MAX_WINDOW_PIXELS = {2: 160**2, 3: 48**3}  # of a crop after resampling
CANDIDATE_SIZES = {2: (9, 18, 36, 72, 144), 3: (10, 25)}  # diameters in pixels
MODEL_WINDOW_RADIUS = {2: 100, 3: 18}  # of a model's crop, in pixels at its working scale
MODEL_WEIGHT = 4.0  # of the model's prior, in log odds
MODEL_SHARPNESS = 12  # the inverse temperature of the softmax over the scores of candidates
SHRINKS = (1.0, 2.0, 4.0)  # at which the generalist is tried, if the object size is unknown
SHRINK_PENALTY = 0.05  # in score, per halving. At a coarse scale, a clump looks like one object.
MIN_GENERALIST_SCORE = 0.4  # below this, its candidates do not guide the cut
MIN_FRAME_SIDE = 48  # pixels at the coarsest scale
MIN_DIAMETER = 4  # pixels
SIZE_MISMATCH_PENALTY = 0.1  # in IoU, per unit of log ratio between measured and assumed diameter
SIZE_TOLERANCE = 0.25  # the log ratio beyond which the measured diameter is evaluated too


class ObjectPicker:
    """Gives the object under a click. Further clicks inside and outside it refine it.

    Only the surroundings of the clicks are read, so the image may be of any size.

    Parameters
    ----------
    image : array or Image
        One 2D image or one volume.
    model : Model, optional
        From `train_objects`. Its candidates then guide the cut, unless it is a 2D model and the
        image is a volume. In 2D, the default is the generalist.
    object_size : float, optional
        The typical diameter in pixels. Without it or a model, several sizes are tried.
    channel_axis : int, optional
        With a model, the default is as in training.
    spacing : sequence of float, optional
        The pixel size along each spatial axis.
    """

    def __init__(
        self,
        image: Any,
        *,
        model: Model | None = None,
        object_size: float | None = None,
        channel_axis: int | None = None,
        spacing: Sequence[float] | None = None,
    ) -> None:
        if object_size is not None and not 2 <= object_size < 1e5:
            raise ValueError(f"object_size is {object_size}; expected at least 2 pixels.")
        self._model = None if model is None else check_model_type(model, ObjectModel)
        if self._model is None or isinstance(image, Image):
            (interpreted,) = as_images([image], channel_axis=channel_axis, spacing=spacing)
        else:
            axis = AS_TRAINED if channel_axis is None else channel_axis
            interpreted = self._model.inputs.read_axes(
                image, axis, AS_TRAINED, spacing, volumes=True
            )
        if interpreted.stack_axes:
            raise ValueError(f"{interpreted.name} is a stack; expected one plane or one volume.")
        with parallel.execution_context():
            inputs = InputSpec.from_images([interpreted], scaling="frozen")
            self._frame, self._aspect = (
                inputs.get_training_frame(interpreted),
                np.array(inputs.pixel_aspect),
            )
            self._object_size = object_size
            self._model_frames: list[Frame] = []  # one for each scale at which the model is tried
            if inputs.ndim == 2 and (self._model is None or self._model.is_generalist):
                self._object_size = object_size or getattr(self._model, "object_size", None)
                self._model = self._model or load_generalist()
                shrinks = [select_shrink(self._object_size)] if self._object_size else SHRINKS
                self._model_frames = [
                    self._frame.downscale_by(shrink)
                    for shrink in shrinks
                    if shrink == shrinks[0] or min(self._frame.shape) >= MIN_FRAME_SIDE * shrink
                ]
            elif self._model is not None and self._model.inputs.ndim == inputs.ndim:
                self._model_frames = self._model.get_frames(interpreted)[:1]

    def pick(self, inside: Any, outside: Any = ()) -> np.ndarray:
        """Return the full-size boolean mask of the object that contains the points `inside` and
        none of those `outside`. Points are pixel coordinates."""
        inside, outside = self._validate_points(inside), self._validate_points(outside)
        if not len(inside) or (inside[:, None] == outside).all(axis=2).any():
            raise ValueError("Give at least one point inside, which is not also given as outside.")
        with parallel.execution_context():
            prior = self._select_model_prior(inside, outside)
        with parallel.execution_context(1):
            size = (
                compute_equivalent_diameter(prior.area * self._aspect.prod(), len(self._aspect))
                if prior
                else self._object_size
            )
            slices, problem, logits = self._compute_unaries(size, inside, outside)
            if prior:
                logits = logits + prior.compute_logits(slices, logits.shape)
            foreground = problem.solve_cut(logits)
            # Where they agree with the cut, the logits place the outline between its pixels.
            signs = np.where(foreground, np.float32(1), np.float32(-1))
            level = resize_array(
                signs * (signs * logits).clip(0.3, 3).astype(np.float32), get_slices_shape(slices)
            )
        mask = np.zeros(self._frame.shape, bool)
        mask[slices] = level > 0
        mask[*inside.T], mask[*outside.T] = True, False
        return mask

    def _select_model_prior(self, inside: np.ndarray, outside: np.ndarray) -> _ModelPrior | None:
        """Return the prior of the scale whose best candidate scores highest."""
        if (model := self._model) is None:
            return None
        priors = parallel.map_in_threads(
            lambda frame: _compute_model_prior(model, frame, inside, outside), self._model_frames
        )
        min_score = MIN_GENERALIST_SCORE if model.is_generalist else -1
        return max(
            (prior for prior in priors if prior and prior.score > min_score),
            key=lambda prior: prior.score - SHRINK_PENALTY * np.log2(prior.frame.steps[-1]),
            default=None,
        )

    def _validate_points(self, points: Any) -> np.ndarray:
        shape = self._frame.shape
        array = (
            np.atleast_2d(np.asarray(points, float)).round()
            if len(points)
            else np.empty((0, len(shape)))
        )
        if array.shape[1:] != (len(shape),) or not ((array >= 0) & (array < shape)).all():
            raise ValueError(
                f"Got the points {points}; expected a list of positions within {shape}."
            )
        return array.astype(np.intp)

    def _compute_unaries(
        self, given_size: float | None, inside: np.ndarray, outside: np.ndarray
    ) -> tuple[Slices, ClickProblem, np.ndarray]:
        """Compute logits at `given_size` or the best of `CANDIDATE_SIZES`, and again at the
        measured size if that differs."""
        ndim = len(self._aspect)

        def evaluate_size(size: float) -> tuple[float, float, Slices, ClickProblem, np.ndarray]:
            slices, problem = self.crop_around_clicks(size, inside, outside)
            logits = problem.compute_logits(
                [load_pretrained_network("clicks", stage) for stage in STAGE_NAMES]
            )
            probabilities, foreground = special.expit(logits), logits > 0
            measured_size = (
                compute_equivalent_diameter((foreground.sum() + 1) * prod(problem.aspect), ndim)
                / DIAMETERS[ndim]
            )
            expected_iou = (
                probabilities[foreground].sum() / np.maximum(probabilities, foreground).sum()
            )
            return (
                expected_iou - SIZE_MISMATCH_PENALTY * abs(np.log(measured_size)),
                measured_size * size,
                slices,
                problem,
                logits,
            )

        sizes = (
            [max(given_size, MIN_DIAMETER)]
            if given_size
            else [size for size in CANDIDATE_SIZES[ndim] if size < 2 * max(self._frame.shape)]
            or [9]
        )
        attempts = [evaluate_size(size) for size in sizes]
        measured_size = max(attempts, key=lambda attempt: attempt[0])[1]
        if min(abs(np.log(measured_size / size)) for size in sizes) > SIZE_TOLERANCE:
            attempts.append(evaluate_size(max(measured_size, MIN_DIAMETER)))
        return max(attempts, key=lambda attempt: attempt[0])[2:]

    def crop_around_clicks(
        self, size: float, inside: np.ndarray, outside: np.ndarray
    ) -> tuple[Slices, ClickProblem]:
        """Crop around the clicks, and resample so that objects of `size` pixels suit the
        networks."""
        ndim, (low, high) = len(self._aspect), compute_bounds(inside)
        margin = np.ceil(WINDOW_RADIUS[ndim] * size / self._aspect).astype(int)
        slices = expand_slices(
            tuple(map(slice, low, high + 1, strict=True)), margin, self._frame.shape
        )
        lengths, origin = np.array(get_slices_shape(slices)), [part.start for part in slices]
        zoom = min(
            DIAMETERS[ndim] / size,
            (MAX_WINDOW_PIXELS[ndim] / prod(lengths * self._aspect)) ** (1 / ndim),
        )
        # Slices that are far apart are not interpolated.
        shape = np.maximum(
            (lengths * np.minimum(zoom * self._aspect, max(zoom, 1))).round(), 2
        ).astype(int)
        aspect = lengths / shape * self._aspect * zoom
        visible_outside = outside[((outside >= origin) & (outside < origin + lengths)).all(axis=1)]
        points = (
            ((point_set - origin + 0.5) * shape / lengths).astype(np.intp)
            for point_set in (inside, visible_outside)
        )
        pixels = resize_array(self._frame.read_pixels(slices), shape.tolist())
        return slices, ClickProblem(pixels, tuple(aspect.round(1).clip(1).tolist()), *points)


@dataclass(frozen=True)
class _ModelPrior:
    """Within `slices` of a model's grid, each pixel's `coverage` by the candidates that are
    consistent with the clicks.

    `score` and `area` (in native pixels) are those of the best such candidate.
    """

    frame: Frame
    slices: Slices
    coverage: np.ndarray
    score: float
    area: float

    def compute_logits(self, native: Slices, shape: tuple[int, ...]) -> np.ndarray:
        """Return the prior's logits for the `native` slices of the image, resampled to `shape`."""
        steps = np.divide(get_slices_shape(native), shape) / self.frame.steps
        origin = [
            outer.start / step - inner.start
            for outer, inner, step in zip(native, self.slices, self.frame.steps, strict=True)
        ]
        coverage = scipy.ndimage.affine_transform(
            self.coverage, steps, origin + steps / 2 - 0.5, shape, order=1, mode="nearest"
        )
        return MODEL_WEIGHT * self.score * (2 * coverage - 1)


def _compute_model_prior(
    model: ObjectModel, frame: Frame, inside: np.ndarray, outside: np.ndarray
) -> _ModelPrior | None:
    points = [
        (point_set / frame.steps).astype(np.intp).clip(0, np.array(frame.shape) - 1)
        for point_set in (inside, outside)
    ]
    low, high = compute_bounds(points[0])
    radius = np.minimum(model.tiling.halo, MODEL_WINDOW_RADIUS[len(low)])
    slices = expand_slices(
        tuple(map(slice, low, high + 1, strict=True)),
        max(frame.shape) if model.photo else radius,
        frame.shape,
    )
    maps = model.compute_pixel_maps(frame.read_pixels(slices))
    candidates = model.maker(maps).propose_candidates()
    atoms, hit_counts = candidates.regions.atoms.labels, []
    for point_set in (point_set - [part.start for part in slices] for point_set in points):
        visible = point_set[((point_set >= 0) & (point_set < atoms.shape)).all(axis=1)]
        hit_counts.append(candidates.regions.members[:, atoms[*visible.T]].sum(axis=1))
    consistent = candidates[(hit_counts[0] == len(inside)) & (hit_counts[1] == 0)]
    if not len(consistent):
        return None
    scores = model.score_candidates(maps, consistent).max(axis=1)
    coverage = (special.softmax(MODEL_SHARPNESS * scores) @ consistent.regions.members)[
        atoms
    ].astype(np.float32)
    area = consistent.regions.areas[scores.argmax()] * prod(frame.steps)
    return _ModelPrior(frame, slices, coverage, float(scores.max()), area)
