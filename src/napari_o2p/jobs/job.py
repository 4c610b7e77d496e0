"""The three jobs behind one interface, for the command and the widgets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from napari_o2p.jobs.areas.model import AreaModel
from napari_o2p.jobs.areas.training import AreaTrainer, train_areas
from napari_o2p.jobs.model import Model
from napari_o2p.jobs.objects.model import ObjectModel
from napari_o2p.jobs.objects.training.trainer import ObjectTrainer, train_objects
from napari_o2p.jobs.regions.model import RegionModel
from napari_o2p.jobs.regions.training import RegionTrainer, train_regions


@dataclass(frozen=True)
class Job:
    """The training interface of one job. Its `Model` applies itself, and returns a `Result`.

    Attributes
    ----------
    train : function
        Takes images, the arguments in `required_arguments`, any in `optional_arguments`, and those
        of `train_areas` that say how images are read.
    trainer : class
        Takes images and ``model.required_labels``, and is a `Trainer`. Its method ``train`` takes
        the other arguments, and ``model.apply_to_image`` takes it as ``reuse``.
    """

    model: type[Model]
    train: Callable[..., Model]
    trainer: Callable[..., Any]
    required_arguments: tuple[str, ...]
    optional_arguments: tuple[str, ...] = ()


JOBS = {
    "areas": Job(AreaModel, train_areas, AreaTrainer, ("labels",), ("background",)),
    "objects": Job(
        ObjectModel,
        train_objects,
        ObjectTrainer,
        ("background",),
        ("labels", "instances", "preset", "photo"),
    ),
    "regions": Job(RegionModel, train_regions, RegionTrainer, ("labels", "regions")),
}
