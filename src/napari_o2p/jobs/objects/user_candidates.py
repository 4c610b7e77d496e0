"""The candidates that the user proposes, such as other tools' label images, or rejects."""

from dataclasses import dataclass
from typing import Any

from napari_o2p.images.frames import Frame
from napari_o2p.images.image import Image, as_list
from napari_o2p.images.labels import validate_labels
from napari_o2p.images.tiles import Slices
from napari_o2p.regions import Regions, read_regions


@dataclass(frozen=True)
class UserCandidates:
    """The user's candidates on one image.

    Attributes
    ----------
    sources : tuple of label images or Regions
        Proposed candidates.
    propose : bool
        Whether the model's own proposals are used too.
    rejections : tuple of label images or Regions
        Regions that are not objects. They may overlap each other and any annotation.
    """

    sources: tuple[Any, ...] = ()
    propose: bool = True
    rejections: tuple[Any, ...] = ()

    @classmethod
    def from_sources(
        cls, image: Image, sources: Any, propose: bool, rejections: Any = None
    ) -> UserCandidates:
        candidates = _validate_sources(image, sources, "candidates")
        if not candidates and not propose:
            raise ValueError("With propose=False there is nothing to score; pass candidates.")
        return cls(candidates, propose, _validate_sources(image, rejections, "rejections"))

    @property
    def is_empty(self) -> bool:
        return not self.sources and not self.rejections

    def read_regions(self, frame: Frame, slices: Slices) -> Regions | None:
        """Read the proposed candidates within `slices` of the model's grid."""
        return _read_sources(self.sources, frame, slices)

    def read_rejections(self, frame: Frame, slices: Slices) -> Regions | None:
        """Read the rejections within `slices` of the model's grid; None if there are none."""
        regions = _read_sources(self.rejections, frame, slices)
        return regions[regions.areas > 0] if regions and regions.areas.any() else None


def _validate_sources(image: Image, sources: Any, name: str) -> tuple[Any, ...]:
    validated = []
    for source in [] if sources is None else as_list(sources):
        if isinstance(source, Regions):
            validate_labels(image, source.atoms.labels, name)
            validated.append(source)
        else:
            validated.append(validate_labels(image, source, name))
    return tuple(validated)


def _read_sources(sources: tuple[Any, ...], frame: Frame, slices: Slices) -> Regions | None:
    parts = [read_regions(source, frame, slices) for source in sources]
    return Regions.concatenate(parts) if parts else None
