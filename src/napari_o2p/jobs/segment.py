"""The public way to apply an area or object model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from napari_o2p.images.image import Axes, Image, pair_with_images
from napari_o2p.images.inputs import AS_TRAINED, AsTrained, InputSpec
from napari_o2p.io.files import read_image_file
from napari_o2p.io.image_file import ImageFile
from napari_o2p.jobs.areas.model import AreaModel
from napari_o2p.jobs.areas.training import AreaTrainer
from napari_o2p.jobs.model import Model, check_model_type
from napari_o2p.jobs.objects.model import ObjectModel
from napari_o2p.jobs.objects.review import apply_review_edits
from napari_o2p.jobs.objects.training.trainer import ObjectTrainer
from napari_o2p.jobs.postprocessing.chain import ChainModel
from napari_o2p.jobs.postprocessing.particles import apply_filters
from napari_o2p.kernels import parallel
from napari_o2p.kernels.parallel import Progress


def segment(
    image: Any,
    model: Model,
    *,
    channel_axis: int | None | AsTrained = AS_TRAINED,
    stack_axis: Axes | AsTrained = AS_TRAINED,
    spacing: Sequence[float] | None = None,
    threshold: float | None = None,
    candidates: Any = None,
    propose: bool = True,
    corrections: Any = None,
    rejections: Any = None,
    review_edits: Any = None,
    reuse: AreaTrainer | ObjectTrainer | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Any:
    """Segment an image with a model from `train_areas`, `train_objects` or `chain`.

    Parameters
    ----------
    image : array, Image or path, or a list of them
        A dask or zarr array gives lazy results. A 2D object model takes a volume slice by slice,
        and links objects that overlap from one slice to the next.
    model : Model
        The filters that it stores are applied, which computes a lazy result at once.
    channel_axis, stack_axis : int, optional
        By default, as in training.
    spacing : sequence of float, optional
        The pixel size. If it differs from the model's, the image is resampled on the way.
    threshold : float, optional
        For objects: the minimum score, instead of the fitted one.
    candidates : label image or Regions, or a list of them, optional
        For objects: your own proposals, such as the results of other tools.
    propose : bool
        For objects: whether generated proposals are used beside the `candidates`.
    corrections : label image, optional
        For objects: annotations as in ``train_objects(instances=...)``. Each outlined object is
        in the result as drawn, and nothing is detected on annotated background.
    rejections : label image, optional
        For objects: each value marks a region that is not an object. The detection that matches it
        is removed, and its parts may be detected; no other object changes.
    review_edits : label image, optional
        Edits of the finished result: 1 deletes the object under it, and each higher value is an
        object as drawn. No other object changes.
    reuse : AreaTrainer or ObjectTrainer, optional
        The trainer that made `model`. It caches results for its own images.
    workers : int, optional
        The number of threads; all cores by default.
    progress : callable, optional
        Called as ``progress(done, total)``. Raising from it cancels.

    Returns
    -------
    Segmentation
        For a list of images, a list. The label images and `candidates` are then lists too.
    """
    trained: Model = check_model_type(model, AreaModel, ObjectModel, ChainModel)  # type: ignore[assignment]
    options = {"threshold": threshold, "reuse": reuse, "propose": None if propose else False}
    image_options = {
        "candidates": candidates,
        "corrections": corrections,
        "rejections": rejections,
        "review_edits": review_edits,
    }

    def segment_image(item: Any, item_options: dict[str, Any]) -> Any:
        item = prepare_image(item, trained, channel_axis, stack_axis, spacing)
        passed = {
            name: value for name, value in (options | item_options).items() if value is not None
        }
        edits = passed.pop("review_edits", None)
        result = apply_filters(trained.apply_to_image(item, **passed), trained)
        return result if edits is None else apply_review_edits(result, trained, edits)

    with parallel.execution_context(workers, progress):
        if not isinstance(image, list | tuple):
            return segment_image(image, image_options)
        option_lists = {
            name: pair_with_images(image, values, name)
            for name, values in image_options.items()
            if values is not None
        }
        return parallel.map_sequentially(
            lambda index: segment_image(
                image[index], {name: values[index] for name, values in option_lists.items()}
            ),
            range(len(image)),
        )


def prepare_image(image: Any, model: Model, *axes_and_spacing: Any) -> Image:
    """Return an array, `Image` or file as an `Image`, with axes as in training unless given."""
    if isinstance(image, str | Path):
        file = read_image_file(image, alpha=model.inputs.channel_count == 4)
        image = apply_training_axes(file, model.inputs).to_image()
    return model.inputs.read_axes(image, *axes_and_spacing, volumes=model.links_slices)  # type: ignore[misc]


def apply_training_axes(file: ImageFile, inputs: InputSpec) -> ImageFile:
    """Read an axis that `file` does not name as time, if it was a stack axis in training."""
    if "Z" not in file.guessed_axes or "T" in file.axes or inputs.ndim == 3:
        return file
    if inputs.stack_axis != (file.axes.index("Z"),):
        return file
    return replace(file, axes=file.axes.replace("Z", "T"), guessed_axes="")
