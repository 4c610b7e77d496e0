"""The interface of a trained model, and what the three jobs share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from napari_o2p.features.backbone import Backbone
from napari_o2p.images.image import MAX_CLASSES, Image
from napari_o2p.images.inputs import InputSpec
from napari_o2p.jobs.postprocessing.filters import GATE_CLASS_NAMES, Filters, Gate
from napari_o2p.jobs.result import Result
from napari_o2p.learning.metrics import Quality
from napari_o2p.validation import check_range, check_value


@dataclass(frozen=True, eq=False)
class Model(ABC):
    """A trained model.

    Attributes
    ----------
    job : {"areas", "objects", "regions"}
    inputs : InputSpec
        The axes, channels, pixel size and intensity range that it expects.
    classes : tuple of int
        The annotated values, in ascending order.
    class_names : tuple of str
    quality : Quality or None
        Held-out scores from training. For areas they cost extra: see `AreaTrainer.assess`.
    filters : Filters
        Which objects count; see `with_filters`.
    gate : Gate or None
        Which objects are positive; see `with_gate`.
    """

    job: ClassVar[str]
    usage: ClassVar[str]  # for the message when it is given to another job's function
    links_slices: ClassVar[bool] = False  # whether a 2D model gives 3D results in a volume
    is_generalist: ClassVar[bool] = False  # whether it comes from `load_generalist`
    required_labels: ClassVar[tuple[str, ...]] = ()  # label images that applying it needs

    inputs: InputSpec
    classes: tuple[int, ...]
    class_names: tuple[str, ...]
    quality: Quality | None
    filters: Filters = field(default=Filters(), kw_only=True)
    gate: Gate | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        classes, names = self.classes, self.class_names
        check_range("The number of classes", len(classes), 1, MAX_CLASSES)
        check_value(len(names) == len(classes), "class_names", names, f"{len(classes)} names")
        is_ascending = list(classes) == sorted(set(classes))
        check_value(is_ascending, "classes", classes, "distinct values in ascending order")
        is_in_range = classes[0] >= 0 and classes[-1] < 2**63
        check_value(is_in_range, "classes", classes, "values from 0 to 2**63 - 1")
        if unknown := set(self.filters.classes) - set(self.classes):
            raise ValueError(f"The model has no class {min(unknown)}; it has {self.names}.")
        if self.gate and not self.yields_objects:
            raise ValueError(
                f"A gate classifies objects, but this {self.job} model gives none. Use an objects "
                "model, or an areas model with particles: with_filters(classes=...)."
            )

    def __repr__(self) -> str:
        return f"<{self.job} model of {self.names}>"

    @property
    def names(self) -> dict[int, str]:
        return dict(zip(self.classes, self.class_names, strict=True))

    @property
    def result_names(self) -> dict[int, str]:
        """The classes of its results: those of the gate if it has one, and otherwise `names`."""
        return self.gate.names if self.gate else self.names

    @property
    def yields_objects(self) -> bool:
        """Whether its results have ``instances``."""
        return self.job in ("objects", "chain") or bool(self.filters.classes)

    @property
    def channel_count(self) -> int:
        return len(self.inputs.channels)

    @property
    def label_dtype(self) -> np.dtype:
        return np.min_scalar_type(self.classes[-1])

    @property
    def settings(self) -> dict[str, object]:
        """What a user should know about it, besides its inputs and classes."""
        settings: dict[str, object] = {"pretrained": self.backbone.name} if self.backbone else {}
        return settings | {"gate": self.gate} if self.gate else settings

    @property
    def backbone(self) -> Backbone | None:
        """The pretrained network that it needs."""
        return None

    def prepare(self) -> None:
        """Fetch and check the pretrained weights now, if it needs any."""
        if self.backbone:
            self.backbone.prepare()

    def with_filters(self, **settings: Any) -> Self:
        """Return a copy that stores these settings of `particles`, which `segment` then applies."""
        return replace(self, filters=replace(self.filters, **settings))

    def with_gate(
        self,
        column: str,
        threshold: float,
        class_names: Sequence[str] = GATE_CLASS_NAMES,
        *,
        ring_width: float | None = None,
    ) -> Self:
        """Return a copy that classifies its objects or particles by a threshold on a measurement.

        Parameters
        ----------
        column : str
            A column of `measure`, such as ``"mean_GFP"`` or ``"area (µm²)"``. A unit in the name
            is converted for images in another. Without one, it is that of the training images.
        threshold : float
            Objects above it get class 2, and the others class 1. These replace the model's classes.
        class_names : pair of str
            The names of classes 1 and 2.
        ring_width : float, optional
            As in `measure`, for a column of the ring; in the unit of the training images.
        """
        names: Any = class_names
        return replace(self, gate=Gate(column, threshold, names, ring_width))

    @abstractmethod
    def apply_to_image(self, image: Image, **options: Any) -> Result:
        """Apply it to an image. `options` are `required_labels`, and those of `segment` or
        `classify`."""

    def reject_options(self, options: Mapping[str, Any]) -> None:
        """Refuse options that only the models of other jobs take."""
        if options:
            raise ValueError(f"A model for {self.job} does not take {' or '.join(options)}.")


def check_model_type[M: Model](model: Any, *model_types: type[M]) -> M:
    """Refuse a model of another job, naming the function that takes it."""
    if isinstance(model, model_types):
        return model
    if not isinstance(model, Model):
        raise TypeError(
            f"Got a {type(model).__name__}; expected a model, from training or load_model."
        )
    raise ValueError(f"This model was trained for {model.job}. Use it with {model.usage}.")


def name_classes(
    values: Iterable[int], names: Mapping[int, str] | None, min_count: int = 2
) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Check the annotated `values` against `names`, and give the others default names."""
    classes, names = tuple(sorted(map(int, set(values)))), dict(names or {})
    check_class_count(len(classes))
    if not classes:
        raise ValueError(
            "Nothing is annotated. Annotate a few examples of each class; 0 means unlabelled."
        )
    if missing := [value for value in names if value and value not in classes]:
        missing_names = ", ".join(f"{names[value]!r} ({value})" for value in missing)
        raise ValueError(
            f"There are no annotations for {missing_names}. Add some, or remove the name."
        )
    if len(classes) < min_count:
        raise ValueError(
            f"Only class {classes[0]} is annotated. Add a second class, such as background."
        )
    return classes, tuple(str(names.get(value, f"class {value}")) for value in classes)


def check_class_count(count: int) -> None:
    if count > MAX_CLASSES:
        raise ValueError(
            f"The labels hold {count} classes; the limit is {MAX_CLASSES}. If each value is one "
            "object, this is an instance mask: train objects with it as instances."
        )
