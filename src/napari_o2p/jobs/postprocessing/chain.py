"""A detector and a classifier that run as one model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from napari_o2p.features.backbone import Backbone
from napari_o2p.images.image import Image
from napari_o2p.jobs.areas.model import AreaModel
from napari_o2p.jobs.model import Model, check_model_type
from napari_o2p.jobs.objects.model import ObjectModel
from napari_o2p.jobs.objects.result import ObjectTable
from napari_o2p.jobs.postprocessing.instances import Instances
from napari_o2p.jobs.postprocessing.particles import apply_filters
from napari_o2p.jobs.regions.model import RegionModel
from napari_o2p.kernels import parallel
from napari_o2p.validation import check_value


@dataclass(frozen=True, eq=False, repr=False)
class ChainModel(Model):
    """The result of `chain`. Its classes are the sorter's, and its background is 0."""

    job = "chain"
    usage = "segment(image, model)"

    finder: Model
    sorter: RegionModel

    def __post_init__(self) -> None:
        super().__post_init__()
        check_value(self.classes == self.sorter.classes, "classes", self.classes, "sorter.classes")
        check_value(self.inputs == self.finder.inputs, "inputs", self.inputs, "finder.inputs")
        if isinstance(self.finder, AreaModel) and not self.finder.filters.classes:
            raise ValueError(
                "An areas model finds no objects to sort until it is told which classes are "
                "particles. Use model.with_filters(classes=...), or --particles."
            )

    @property
    def links_slices(self) -> bool:  # type: ignore[override]
        return self.finder.links_slices

    @property
    def settings(self) -> dict[str, object]:
        detection = {"finds": self.finder.names, "filters before sorting": self.finder.filters}
        classification = {f"sorter's {name}": value for name, value in self.sorter.settings.items()}
        gate = {"gate": self.gate} if self.gate else {}
        return self.finder.settings | detection | classification | {"background": 0} | gate

    @property
    def backbone(self) -> Backbone | None:
        return self.finder.backbone or self.sorter.backbone

    def prepare(self) -> None:
        self.finder.prepare()
        self.sorter.prepare()

    def apply_to_image(self, image: Image, **options: Any) -> Instances:
        with parallel.progress_range(0, 0.6):
            detections = apply_filters(
                self.finder.apply_to_image(image, **options).settled(), self.finder
            )
        with parallel.progress_range(0.6, 1):
            return self.classify_objects(detections)

    def classify_objects(self, detections: Any) -> Instances:
        """Classify each object. One that spans several slices gets their mean probabilities."""
        ids = detections.objects.ids
        votes = np.zeros((len(ids), len(self.classes)), np.float32)
        if len(ids):
            classification = self.sorter.apply_to_image(
                detections.image, np.asarray(detections.instances)
            )
            areas = np.concatenate(
                [part.native_regions.areas for part in classification.frame_regions]
            )
            np.add.at(
                votes,
                np.searchsorted(ids, classification.ids),
                classification.probabilities * areas[:, None],
            )
        classes = np.array(self.classes, self.label_dtype)[votes.argmax(axis=1)]
        objects = ObjectTable(ids, classes, votes.max(axis=1) / votes.sum(axis=1).clip(1e-30))
        return Instances(
            detections,
            detections.instances,
            objects,
            classes.dtype.type(0),
            excluded_mask=detections.excluded_mask,
            derive=self.classify_objects,
        )


def chain(finder: Model, sorter: Model) -> ChainModel:
    """Join a model that detects objects and one that classifies them.

    Parameters
    ----------
    finder : Model
        From `train_objects`; or from `train_areas`, with the classes of its particles stored.
    sorter : Model
        From `train_regions`. If its scaling is "frozen" and that of `finder` is not, it becomes
        "auto", so that a change of the acquisition is corrected for both.

    Returns
    -------
    Model
        It is applied by `segment`, and saved like any other.
    """
    check_model_type(finder, AreaModel, ObjectModel)
    sorter = check_model_type(sorter, RegionModel)
    if finder.gate:
        raise ValueError(
            "The detector has a gate, whose classes the classifier would replace. Call with_gate "
            "on the chain instead."
        )
    intensity = sorter.inputs.intensity
    if finder.inputs.intensity.scaling != intensity.scaling == "frozen" and intensity.background:
        inputs = replace(sorter.inputs, intensity=replace(intensity, scaling="auto"))
        sorter = replace(sorter, inputs=inputs)
    return ChainModel(finder.inputs, sorter.classes, sorter.class_names, None, finder, sorter)
