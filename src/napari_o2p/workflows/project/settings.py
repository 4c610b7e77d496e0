"""The settings that a project stores for each job."""

from dataclasses import dataclass, field, replace
from typing import Any

from napari_o2p.jobs.model import Model
from napari_o2p.jobs.postprocessing.chain import chain
from napari_o2p.jobs.postprocessing.filters import Filters, Gate


@dataclass
class JobSettings:
    """The user's settings for one job. None selects the default of training.

    Attributes
    ----------
    classes : dict
        The name of each annotation value; "" if it has none.
    channels, scaling, pretrained, void, background, preset, photo
        As in `train_objects`.
    by_object : bool
        For objects: whether each annotation value is one object, and not a class.
    threshold : float or None
        For objects: the score threshold, in place of the fitted one.
    filters : Filters
        Which objects or particles count.
    sorter : Model or None
        A regions model that classifies the objects.
    ring_width, properties
        As in `measure`.
    gate : Gate or None
        Which objects or particles are positive.
    """

    classes: dict[int, str] = field(default_factory=dict)
    channels: tuple[int | str, ...] | None = None
    scaling: str | None = None
    pretrained: Any = None
    void: int | None = None
    background: int | None = None
    by_object: bool = True
    preset: str | None = None
    photo: bool | None = None
    threshold: float | None = None
    filters: Filters = Filters()
    sorter: Model | None = None
    ring_width: float | None = None
    properties: tuple[str, ...] | None = None
    gate: Gate | None = None

    @property
    def class_names(self) -> dict[int, str]:
        return {value: name for value, name in self.classes.items() if name}

    def get_explicit_values(self, *names: str) -> dict[str, Any]:
        """Return those of the settings `names` that are not None."""
        return {name: value for name in names if (value := getattr(self, name, None)) is not None}

    def apply_to_model(self, model: Model) -> Model:
        """Return a copy of `model` with the settings that need no training."""
        names = tuple(self.class_names.get(value, name) for value, name in model.names.items())
        particle_classes = tuple(value for value in self.filters.classes if value in model.classes)
        filters = replace(self.filters, classes=particle_classes)
        threshold = self.get_explicit_values("threshold")
        model = replace(model, class_names=names, filters=filters, gate=None, **threshold)
        if model.yields_objects and self.sorter:
            model = chain(model, self.sorter)
        return replace(model, gate=self.gate) if model.yields_objects and self.gate else model
