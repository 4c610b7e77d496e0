"""The public way to apply a regions model."""

from collections.abc import Sequence
from typing import Any

from napari_o2p.images.image import Axes
from napari_o2p.images.inputs import AS_TRAINED, AsTrained
from napari_o2p.jobs.model import Model, check_model_type
from napari_o2p.jobs.regions.model import RegionModel
from napari_o2p.jobs.regions.result import Classification
from napari_o2p.jobs.regions.training import RegionTrainer
from napari_o2p.kernels import parallel
from napari_o2p.kernels.parallel import Progress


def classify(
    image: Any,
    regions: Any,
    model: Model,
    *,
    channel_axis: int | None | AsTrained = AS_TRAINED,
    stack_axis: Axes | AsTrained = AS_TRAINED,
    spacing: Sequence[float] | None = None,
    reuse: RegionTrainer | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Classification:
    """Give each region a class.

    Parameters
    ----------
    image : array or Image
    regions : Regions or label image
    model : Model
        From `train_regions`.
    reuse : RegionTrainer, optional
        The trainer that made `model`. It caches the descriptors of its own images and regions.
    channel_axis, stack_axis, spacing, workers, progress
        As in `segment`.
    """
    trained = check_model_type(model, RegionModel)
    image = trained.inputs.interpret_image(image, channel_axis, stack_axis, spacing)
    with parallel.execution_context(workers, progress):
        return trained.apply_to_image(image, regions, reuse)
