"""A whole job in one file: images, annotations, settings and models."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from napari_o2p.features.backbone import needs_download_consent
from napari_o2p.jobs.job import JOBS
from napari_o2p.jobs.model import Model
from napari_o2p.jobs.postprocessing.chain import ChainModel
from napari_o2p.jobs.postprocessing.filters import Filters
from napari_o2p.kernels import parallel
from napari_o2p.kernels.parallel import Progress
from napari_o2p.store.model_file import serialize_model
from napari_o2p.store.project_file import ProjectFile, read_project, write_project
from napari_o2p.store.schema.project import ProjectRecord
from napari_o2p.workflows.batch.sources import find_sources, normalize_path
from napari_o2p.workflows.project.image import ProjectImage
from napari_o2p.workflows.project.records import (
    build_images,
    build_settings,
    make_image_records,
    make_relative_path,
    make_settings_record,
)
from napari_o2p.workflows.project.settings import JobSettings
from napari_o2p.workflows.project.training import TrainerCache, TrainingCall, make_training_call

SUFFIX = ".o2proj"


@dataclass(eq=False)
class Project:
    """What the Train widget saves: all that is needed to continue a job, or to train again.

    Attributes
    ----------
    job : {"areas", "objects", "regions"}
        The active job. Each job has its own annotations, settings and model.
    images : list of ProjectImage
    settings : dict
        The `JobSettings` of each job.
    models : dict
        The model of each job that has one, as it was trained or loaded. See also `model`.
    outdated : set
        The jobs whose annotations or settings have changed since their model was trained.
    loaded : set
        The jobs whose model was loaded from a file, and not trained on their annotations.
    current : int
        The index of the selected image.
    locked : bool
        Whether the model is locked for reviewing, so that the tools edit only results.
    named_models : dict
        Further models by name, which a batch run applies together with `model`.
    relations : dict
        For the name of a model, the name of the one whose objects are its objects' parents.
    file : ProjectFile or None
        The file that it was last loaded from or saved to.
    stored_networks : frozenset
        The `pretrained` settings that were read from a file, which may not cause a download.

    Examples
    --------
    ::

        project = Project.load("steel.o2proj")
        save_model(project.train(), "steel.o2p")
    """

    job: str = "areas"
    images: list[ProjectImage] = field(default_factory=list)
    settings: dict[str, JobSettings] = field(
        default_factory=lambda: {job: JobSettings() for job in JOBS}
    )
    models: dict[str, Model] = field(default_factory=dict)
    outdated: set[str] = field(default_factory=set)
    loaded: set[str] = field(default_factory=set)
    current: int = 0
    locked: bool = False
    named_models: dict[str, Model] = field(default_factory=dict)
    relations: dict[str, str] = field(default_factory=dict)
    file: ProjectFile | None = field(default=None, repr=False)
    stored_networks: frozenset[Any] = field(default=frozenset(), repr=False)

    @property
    def model(self) -> Model | None:
        """The model of `job`, with the threshold and filters of its settings."""
        model = self.models.get(self.job)
        return model and self.settings[self.job].apply_to_model(model)

    @property
    def by_object(self) -> bool:
        """Whether each annotation value is one object."""
        takes_instances = "instances" in JOBS[self.job].optional_arguments
        return takes_instances and self.settings[self.job].by_object

    @property
    def required_labels(self) -> tuple[str, ...]:
        """The label images that applying the model needs."""
        return JOBS[self.job].model.required_labels

    @property
    def missing(self) -> list[ProjectImage]:
        """The images whose file is not found, or was replaced after it was annotated."""
        return [image for image in self.images if image.is_missing or image.is_replaced]

    def copy_with_images(self, images: list[ProjectImage]) -> Project:
        """Return a copy with other `images`, which later changes to this project do not affect."""
        return replace(
            self,
            images=images,
            settings={
                job: replace(settings, classes=dict(settings.classes))
                for job, settings in self.settings.items()
            },
            models=dict(self.models),
            outdated=set(self.outdated),
            loaded=set(self.loaded),
            named_models=dict(self.named_models),
            relations=dict(self.relations),
        )

    def add(self, paths: Iterable[str | Path]) -> list[ProjectImage]:
        """Add the images in files and nested directories, unread. Return the new ones."""
        return self.add_new_images(find_images(paths)[0])

    def add_new_images(self, images: Iterable[ProjectImage]) -> list[ProjectImage]:
        known_keys = {image.source_key for image in self.images}
        new_images = [image for image in images if image.source_key not in known_keys]
        self.images += new_images
        return new_images

    def locate(self, image: ProjectImage, path: str | Path) -> None:
        """Give the path of a missing or replaced image. Others that moved with it are found too.

        A file of the right shape is accepted with a warning if its content hash differs.
        """
        old_path, new_path = image.path, normalize_path(Path(path))
        located = replace(image, path=new_path, content_hash=None, loaded=None)
        shape = located.read().label_shape
        for labels in image.label_images:
            if labels.shape != shape:
                raise ValueError(
                    f"{new_path.name} has shape {shape}, but the annotations of {image.name} have "
                    f"shape {labels.shape}. Choose the file that was annotated."
                )
        if image.label_images and not image.matches_file(new_path):
            warnings.warn(
                f"{new_path.name} differs from the file that was annotated. Check that the "
                f"annotations of {image.name} fit it.",
                stacklevel=2,
            )
        image.path, image.fallback_paths, image.content_hash = new_path, (), located.content_hash
        for other in self.images:
            if old_path and other.path and (other.is_missing or other.is_replaced):
                relative_path = make_relative_path(other.path, old_path.parent)
                candidate = normalize_path(new_path.parent / relative_path)
                if other.matches_file(candidate):
                    other.path, other.fallback_paths = candidate, ()

    def use_model(self, model: Model) -> str:
        """Adopt a model from elsewhere, with its classes and filters. Return its job."""
        sorter, gate = None, model.gate
        if isinstance(model, ChainModel):
            changed_filters = {
                name: value
                for name, value in vars(model.filters).items()
                if value != getattr(Filters, name)
            }
            sorter = model.sorter
            model = model.finder.with_filters(**changed_filters)
        job, settings = model.job, self.settings[model.job]
        settings.sorter, settings.gate = sorter, gate
        self.models[job], settings.threshold, settings.filters = model, None, model.filters
        settings.classes |= {
            value: "" if name == f"class {value}" else name
            for value, name in model.names.items()
            if value
        }
        self.loaded.add(job)
        return job

    def train(self, *, workers: int | None = None, progress: Progress | None = None) -> Model:
        """Train on every annotated image, as the Train widget does. The model becomes `model`.

        If that replaces a different model, the images are no longer marked as reviewed.
        """
        with parallel.execution_context(workers, progress):
            model = self.make_training_call().train_model(TrainerCache())
        previous_model, self.models[self.job] = self.models.get(self.job), model
        if previous_model and serialize_model(previous_model) != serialize_model(model):
            for image in self.images:
                image.reviewed = False
        self.outdated.discard(self.job)
        self.loaded.discard(self.job)
        return self.settings[self.job].apply_to_model(model)

    def make_training_call(self) -> TrainingCall:
        settings = self.settings[self.job]
        name = settings.pretrained
        if isinstance(name, str) and name in self.stored_networks and needs_download_consent(name):
            raise ValueError(
                f"The project's setting pretrained is {name!r}, which is not on this machine. If "
                f"you trust it, download it with load_backbone({name!r})."
            )
        return make_training_call(self.job, self.images, settings, self.by_object)

    def save(self, path: str | Path) -> None:
        """Write one file, which by convention ends in ``.o2proj``. The write is atomic.

        Raises FileExistsError if another writer has saved to `path` since this project was loaded
        from it or saved to it.
        """
        self.file = write_project(path, self.make_record(Path(path).resolve().parent), self.file)

    def make_record(self, directory: Path) -> ProjectRecord:
        """Make the record for a project file in the resolved `directory`."""
        fields = {name: getattr(self, name) for name in ProjectRecord.model_fields}
        fields["images"] = make_image_records(self.images, directory)
        fields["settings"] = {job: make_settings_record(x) for job, x in self.settings.items()}
        return ProjectRecord(**fields)

    @classmethod
    def load(cls, path: str | Path) -> Project:
        """Read a project. The file holds plain data; images that are not found are `missing`."""
        record, file = read_project(path)
        fields: dict[str, Any] = dict(record)
        fields |= {"outdated": set(record.outdated), "loaded": set(record.loaded)}
        fields["images"] = build_images(record.images, file.path.parent)
        fields["settings"] = {job: JobSettings() for job in JOBS} | {
            job: build_settings(settings) for job, settings in record.settings.items()
        }
        networks = frozenset(settings.pretrained for settings in fields["settings"].values())
        return cls(**fields, file=file, stored_networks=networks)


def find_images(paths: Iterable[str | Path]) -> tuple[list[ProjectImage], dict[Path, str]]:
    """Return each image in these files and nested directories, and why other files are excluded."""
    sources, excluded = find_sources(map(Path, paths), recursive=True)
    images = [
        ProjectImage(source.display_name, normalize_path(source.path), source.scene)
        for source in sources
    ]
    return images, excluded
