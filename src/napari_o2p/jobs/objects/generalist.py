"""The objects model that needs no annotations: the generalist network and a pretrained ranker."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from napari_o2p.features import unet
from napari_o2p.features.generalist import GeneralistBank
from napari_o2p.images.frames import Frame
from napari_o2p.images.image import Image
from napari_o2p.images.unconstrained_inputs import UnconstrainedInputSpec
from napari_o2p.jobs.objects.exemplars import compute_class_scores
from napari_o2p.jobs.objects.model import MAX_SHRINK, ObjectModel
from napari_o2p.jobs.objects.size_estimation import estimate_shrink
from napari_o2p.proposals.candidates import Candidates, PixelMaps
from napari_o2p.proposals.pretrained_weights import load_pretrained_network
from napari_o2p.proposals.watershed.flow_generator import FlowGenerator
from napari_o2p.proposals.watershed.generator import ObjectSizes
from napari_o2p.validation import check_range, check_value

BACKGROUND, OBJECT_CLASS = 1, 2  # as in a model that is trained with ``background=1``
THRESHOLD = 0.5
SIZES = ObjectSizes(width=20, least=100, most=2500, extent=160)  # pixels at the working scale
MIN_OBJECT_SIZE = 2  # pixels


@dataclass(frozen=True)
class NetworkStage:
    """A `PixelStage` whose probabilities are those of the generalist network."""

    method: ClassVar[str] = "network"

    bank: GeneralistBank

    def predict_maps(self, pixels: np.ndarray, aspect: tuple[float, ...]) -> PixelMaps:
        responses = self.bank(pixels, aspect)
        no_projection = np.zeros((len(responses.values) + 1, 0), np.float32)
        return PixelMaps(
            pixels, responses, no_projection, unet.get_probabilities(responses), aspect
        )

    def get_halo(self, ndim: int) -> int:
        return unet.HALO

    def get_alignment(self, ndim: int) -> tuple[int, ...]:
        return (unet.ALIGNMENT,) * ndim

    def validate_fields(self, channel_count: int, ndim: int) -> None:
        self.bank.get_output_names(channel_count, ndim)


@dataclass(frozen=True)
class RankScorer:
    """A `Scorer` for one class, whose scores are the ranks of the proposal generator."""

    method: ClassVar[str] = "ranks"

    def validate_shapes(self, class_count: int) -> None:
        check_value(class_count == 1, "The number of classes", class_count, "1")

    def __call__(self, maps: PixelMaps, candidates: Candidates) -> np.ndarray:
        return compute_class_scores(candidates.ranks, np.zeros((len(candidates), 2)), candidates)


@dataclass(frozen=True, eq=False, repr=False)
class GeneralistModel(ObjectModel):
    """The result of `load_generalist`. Without an `object_size`, each image gets its own scale."""

    is_generalist = True

    object_size: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.object_size is not None:
            check_range("object_size", self.object_size, MIN_OBJECT_SIZE, 16 * MAX_SHRINK)

    @property
    def settings(self) -> dict[str, object]:
        return super().settings | {"object_size": self.object_size or "estimated in each image"}

    def get_frames(self, image: Image, reuse: Any = None) -> list[Frame]:
        frames = self.inputs.get_frames(image)
        if self.object_size is not None:
            shrink = unet.select_shrink(self.object_size)
        else:
            shrink = estimate_shrink(self, frames)
        return [frame.downscale_by(shrink) for frame in frames]


def load_generalist(*, object_size: float | None = None) -> GeneralistModel:
    """Return an objects model that needs no annotations, for images with any number of channels.

    It detects whatever looks like separate objects. Volumes are processed slice by slice.

    Parameters
    ----------
    object_size : float, optional
        The typical diameter of the objects, in pixels. By default it is estimated in each image.

    Returns
    -------
    Model
        For `segment`, `propose` and `ObjectPicker`. Its background is 1, and its one class is 2.
    """
    return GeneralistModel(
        UnconstrainedInputSpec.create(),
        (OBJECT_CLASS,),
        ("object",),
        quality=None,
        background=BACKGROUND,
        threshold=THRESHOLD,
        shrink=1.0,
        aspect=(1.0, 1.0),
        classifier=NetworkStage(GeneralistBank(scales=2, textures=False)),
        maker=FlowGenerator(SIZES, load_pretrained_network("flow", "generalist")),
        scorer=RankScorer(),
        object_size=None if object_size is None else float(object_size),
    )
