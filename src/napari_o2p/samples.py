"""One real, partly annotated sample for each job. sample_data/README.md gives the credits."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import napari_o2p as o2p
from napari_o2p.jobs.job import JOBS
from napari_o2p.kernels import parallel

DATA_DIRECTORY = Path(__file__).parent / "sample_data"
BACKGROUND = 1
_LAND_COVER = {1: "building", 2: "water", 3: "land", 4: "road"}
_NUCLEI_CREDIT = (
    "Caicedo et al., Nature Methods 2019 (BBBC038, Broad Institute), with community fixes; CC0"
)
_DUBAI_CREDIT = "Humans in the Loop and MBRSC; labelled by trainees of the Roia Foundation; CC0"


@dataclass(frozen=True)
class Sample:
    job: str
    name: str
    image: o2p.Image
    paint: np.ndarray
    class_names: dict[int, str]
    credit: str
    regions: np.ndarray | None = None

    def train_and_apply(self) -> tuple[o2p.Model, Any]:
        """Train on the annotations, and apply the model to the whole image."""
        arguments = {} if self.regions is None else {"regions": self.regions}
        model = JOBS[self.job].train(self.image, **self.training_arguments, **arguments)
        with parallel.execution_context():
            return model, model.apply_to_image(self.image, **arguments)

    @property
    def training_arguments(self) -> dict[str, Any]:
        """The annotations, as keyword arguments of the job's training function."""
        if self.class_names:
            return {"labels": self.paint, "class_names": self.class_names}
        return {"instances": self.paint, "background": BACKGROUND}

    def get_layer_data(self) -> list[tuple[Any, dict[str, Any], str]]:
        """Return napari's layer data. The annotations' metadata sets up the Train widget."""
        setup = {"job": self.job, "image": self.name, "class_names": dict(self.class_names)}
        layers: list[Any] = [
            (self.image.data, {"name": self.name, "metadata": {"credit": self.credit}}, "image")
        ]
        if self.regions is not None:
            setup["regions"] = "patches"
            layers.append((self.regions, {"name": "patches", "opacity": 0.15}, "labels"))
        annotation_options = {
            "name": f"{self.name} paint",
            "opacity": 0.9 if self.job != "objects" else 0.5,
            "metadata": {"o2p": setup},
        }
        return [*layers, (self.paint.astype(np.uint16), annotation_options, "labels")]


def load(job: str) -> Sample:
    """Load the sample for "objects", "areas" or "regions"."""
    if job not in JOBS:
        raise ValueError(f"There is no sample for {job!r}; expected one of {', '.join(JOBS)}.")
    if job == "objects":
        image = o2p.read_image(DATA_DIRECTORY / "nuclei.png")
        annotations = o2p.read_labels(DATA_DIRECTORY / "nuclei_paint.png")
        return Sample(job, "nuclei", image, annotations, {}, _NUCLEI_CREDIT)
    image = o2p.read_image(DATA_DIRECTORY / "dubai.jpg")
    file_name = "dubai_strokes.png" if job == "areas" else "dubai_dabs.png"
    annotations = o2p.read_labels(DATA_DIRECTORY / file_name)
    regions = o2p.read_labels(DATA_DIRECTORY / "dubai_patches.png") if job == "regions" else None
    return Sample(job, "Dubai", image, annotations, _LAND_COVER, _DUBAI_CREDIT, regions)


def load_nuclei() -> list[Any]:
    return load("objects").get_layer_data()


def load_land_cover() -> list[Any]:
    return load("areas").get_layer_data()


def load_land_patches() -> list[Any]:
    return load("regions").get_layer_data()
