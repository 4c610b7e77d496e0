"""From a project's annotations and settings to a call of a job's trainer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from napari_o2p.jobs.job import JOBS
from napari_o2p.jobs.model import Model
from napari_o2p.kernels import parallel
from napari_o2p.store.project_file import compute_checksum, create_sparse_zeros
from napari_o2p.workflows.project.image import ProjectImage, clear_void, has_annotations
from napari_o2p.workflows.project.settings import JobSettings

TRAINER_CACHE_BYTES = 1 << 30


@dataclass
class TrainerCache:
    """Holds the last trainer for as long as its images and regions are unchanged."""

    key: Any = None
    trainer: Any = None


@dataclass(frozen=True)
class TrainingCall:
    """The arguments of a job's ``train`` function, split between the trainer and its method."""

    job: str
    images: list[ProjectImage]
    labels: dict[str, list[Any]]
    trainer_options: dict[str, Any]
    options: dict[str, Any]

    def get_trainer(self, cache: TrainerCache) -> Any:
        job = JOBS[self.job]
        required_labels = [self.labels[name] for name in job.model.required_labels]
        fingerprints = [image.get_fingerprint() for image in self.images]
        checksums = [list(map(compute_checksum, arrays)) for arrays in required_labels]
        key = (self.job, self.trainer_options, fingerprints, checksums)
        if key != cache.key:
            cache.key = cache.trainer = None  # free the old trainer before creating another
            images = parallel.map_in_threads(ProjectImage.read, self.images)
            cache.trainer = job.trainer(
                images, *required_labels, memory=TRAINER_CACHE_BYTES, **self.trainer_options
            )
            cache.key = key
        return cache.trainer

    @property
    def annotations(self) -> dict[str, list[Any]]:
        """The label images that the trainer's ``train`` method takes."""
        required_names = JOBS[self.job].model.required_labels
        return {name: arrays for name, arrays in self.labels.items() if name not in required_names}

    def train_model(self, cache: TrainerCache) -> Model:
        with parallel.progress_range(0, 0.1):
            trainer = self.get_trainer(cache)
        with parallel.progress_range(0.1, 1):
            return trainer.train(**self.annotations, **self.options)


def make_training_call(
    job_name: str, all_images: Sequence[ProjectImage], settings: JobSettings, by_object: bool
) -> TrainingCall:
    """Collect the annotated images and the settings of a job, and check that they are complete."""
    job = JOBS[job_name]
    annotated = {image for image in all_images if has_annotations(image.paint.get(job_name))}
    if not annotated:
        raise ValueError("There are no annotations yet. Annotate a few examples first.")
    # With full masks, an image without annotations would count as all background.
    uses_rejections = job_name == "objects" and any(image.rejections for image in all_images)
    includes_unannotated = uses_rejections and settings.background != 0
    images = [x for x in all_images if x in annotated or (includes_unannotated and x.rejections)]

    def get_labels(image: ProjectImage, arrays: dict[str, Any]) -> Any:
        if image in annotated:
            return arrays[job_name]
        return create_sparse_zeros(image.rejections[0].shape)

    labels = {"instances" if by_object else "labels": [get_labels(x, x.paint) for x in images]}
    without_regions = [x.name for x in images if x in annotated and job_name not in x.regions]
    if job.model.required_labels or (by_object and len(without_regions) < len(annotated)):
        keyword, description = ("labels", "classes") if by_object else ("regions", "regions")
        if without_regions:
            raise ValueError(f"Choose the layer of {description} for {without_regions[0]}.")
        labels[keyword] = [get_labels(image, image.regions) for image in images]
    if uses_rejections:
        labels["rejections"] = [list(image.rejections) for image in images]
    options = settings.get_explicit_values("void", *job.required_arguments, *job.optional_arguments)
    if "background" in job.required_arguments and "background" not in options:
        raise ValueError("Say what unannotated pixels are: background, or unknown.")
    if "background" in job.optional_arguments and "background" not in options:
        # The annotations are scribbles, however much they cover: 0 and void are both unlabelled.
        if void := options.get("void"):
            labels["labels"] = [clear_void(array, void) for array in labels["labels"]]
        options["void"] = 0
    if settings.class_names and not by_object:
        options["class_names"] = settings.class_names
    trainer_options = settings.get_explicit_values("channels", "scaling", "pretrained")
    return TrainingCall(job_name, images, labels, trainer_options, options)
