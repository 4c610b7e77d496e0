"""Applying models to many images, so that a re-run continues where the last one stopped."""

import json
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from napari_o2p.images.normalization.intensity import FAMILIARITY_THRESHOLD
from napari_o2p.io.atomic import create_temporary_directory
from napari_o2p.workflows.batch.cluster import process_on_cluster
from napari_o2p.workflows.batch.outputs import read_input, write_image_outputs
from napari_o2p.workflows.batch.pairing import exclude_masks, find_masks
from napari_o2p.workflows.batch.processing import BatchReport, process_sources
from napari_o2p.workflows.batch.records import (
    RECORDS_DIRECTORY,
    FileStates,
    OutputRecord,
    get_input_state,
    list_records,
    load_record,
    register_run,
)
from napari_o2p.workflows.batch.settings import BatchSettings
from napari_o2p.workflows.batch.sources import ImageSource, find_sources, make_output_names
from napari_o2p.workflows.batch.summaries import (
    SummarizedImage,
    is_summary_readable,
    write_batch_summary,
)

SUMMARY_RECORD_NAME = "folder"
# What reading a record with an unexpected structure may raise.
RECORD_ERRORS = (LookupError, TypeError, ValueError, OSError)


def process_paths(
    settings: BatchSettings, paths: Iterable[Path], regions: Sequence[Path] = ()
) -> BatchReport:
    """Segment the images in these files and nested directories, or classify their `regions`."""
    settings = replace(settings, output_directory=settings.output_directory.absolute())
    sources, excluded = find_sources(paths, recursive=True)
    pairs, notes = find_masks(sources, regions, recursive=True) if regions else ({}, [])
    if not (sources := exclude_masks(sources, pairs.values())):
        raise ValueError("Every file was taken for the regions of another; expected images.")
    name, count = Counter(source.relative_name.casefold() for source in sources).most_common(1)[0]
    if count > 1:
        raise ValueError(f"Several inputs are named {name}, but for case. Rename one of them.")
    settings.grouping.assign_groups(sources)  # so that a bad pattern or table fails at once
    inputs = {
        source: [item.resolve_paths() for item in (source, pairs.get(source)) if item]
        for source in sources
    }
    with register_run(settings.output_directory):
        run = _BatchRun(
            settings, settings.compute_fingerprint(), make_output_names(sources), inputs
        )
        if settings.scheduler is None:
            report = process_sources(sources, run.process_source)
        else:
            input_paths = [item.path for items in inputs.values() for item in items]
            shared_paths = [settings.output_directory, *input_paths]
            report = process_on_cluster(
                settings.scheduler, sources, run.process_source, shared_paths
            )
        report.excluded, report.notes = excluded, notes
        run.write_summary(report)
    return report


@dataclass(frozen=True)
class _BatchRun:
    """One run, with absolute paths, so that it works in any process.

    Attributes
    ----------
    fingerprint : str
        That of the settings.
    output_names : dict
        The prefix of each image's outputs.
    inputs : dict
        For each image: itself, and its regions if it has any.
    """

    settings: BatchSettings
    fingerprint: str
    output_names: dict[ImageSource, str]
    inputs: dict[ImageSource, list[ImageSource]]
    _input_files: set[Path] = field(default_factory=set)
    _orphans: dict[str, FileStates] = field(default_factory=lambda: defaultdict(dict))

    def __post_init__(self) -> None:
        for items in self.inputs.values():
            self._input_files.update(path for item in items for path in item.files)
        for source, content in self._iterate_records():
            if not source.path.exists():
                self._orphans[source.directory] |= content["outputs"]

    def process_source(self, source: ImageSource, allow_large: bool = True) -> bool | None:
        """Write the outputs of one image unless they are up to date, and return whether it did.

        Without `allow_large`, it returns None for an image that is read in chunks.
        """
        settings, (image_source, *regions) = self.settings, self.inputs[source]
        if not image_source.path.exists():
            raise FileNotFoundError("It does not exist, or is a link to a file that does not.")
        if any(len(regions) < len(model.required_labels) for model in settings.models.values()):
            raise ValueError("There is no file of regions with its name.")
        record = self._get_record(source)
        for ancestor in Path(source.directory).parents:  # `_iterate_records` visits only these
            (settings.output_directory / ancestor / RECORDS_DIRECTORY).mkdir(
                parents=True, exist_ok=True
            )
        overrides = settings.overrides.find_overrides(image_source)
        files = [path for item in self.inputs[source] for path in item.files]
        origin = self._compute_origin(image_source, files)
        notes = {
            "source": _serialize_source(image_source),
            "options": [settings.probabilities, sorted(settings.export)],
        }
        with record.acquire_lock():
            if record.is_current(origin, **notes) and is_summary_readable(record.summary_path):
                return False
            self._check_name_collision(record, image_source.files[0])
            file, image, is_corrected = read_input(settings, image_source, overrides)
            if file.is_large and not allow_large:
                return None
            with create_temporary_directory(settings.output_directory) as directory:
                prefix = directory / self.output_names[source]
                familiarity = write_image_outputs(
                    settings, file, image, regions, overrides, prefix, record.check_replaceable
                )
                record.publish_outputs(
                    directory, origin, familiarity=familiarity, corrected=is_corrected, **notes
                )
        return True

    def write_summary(self, report: BatchReport) -> None:
        """Write the tables and the report of the output directory, and complete `report`."""
        settings = self.settings
        record = OutputRecord(
            settings.output_directory, SUMMARY_RECORD_NAME, settings.overwrite, self._input_files
        )
        with record.acquire_lock():
            contents = self._find_current_records(report)
            failed_sources = [self.inputs[source][0] for source in report.failed]
            groups, notes = settings.grouping.assign_groups([*contents, *failed_sources])
            report.notes += notes
            self._report_warnings(report, contents)
            is_as_reviewed = settings.threshold is None and settings.axes is None
            images = [
                SummarizedImage(
                    source.display_name,
                    groups[source],
                    is_as_reviewed and settings.overrides.find_overrides(source).reviewed,
                    self._get_record(source).summary_path,
                )
                for source in sorted(contents, key=lambda source: source.relative_name)
            ]
            failures = {source.display_name: reason for source, reason in report.failed.items()}
            origins = sorted(json.dumps(content["origin"]) for content in contents.values())
            state = (self.fingerprint, images, origins, sorted(failures.items()))
            if record.is_current(origin := zlib.crc32(ascii(state).encode())):
                return
            with create_temporary_directory(settings.output_directory) as directory:
                explicit_values = settings.get_explicit_values()
                write_batch_summary(directory, settings.models, images, explicit_values, failures)
                try:
                    record.publish_outputs(directory, origin)
                except (ValueError, OSError) as error:  # edited, or open in a spreadsheet
                    report.failed[ImageSource(settings.output_directory)] = str(error)

    def _get_record(self, source: ImageSource) -> OutputRecord:
        return OutputRecord(
            self.settings.output_directory / source.directory,
            source.name,
            self.settings.overwrite,
            self._input_files,
            self._orphans.get(source.directory, {}),
        )

    def _compute_origin(self, source: ImageSource, files: Iterable[Path]) -> list[Any]:
        """Return all that an image's result depends on: settings, input files and overrides."""
        states = [[str(path), get_input_state(path)] for path in files]
        overrides = self.settings.overrides.find_overrides(source)
        return [self.fingerprint, states, overrides.compute_fingerprint()]

    def _check_name_collision(self, record: OutputRecord, path: Path) -> None:
        """Refuse to replace the outputs of another file with the same name that still exists."""
        earlier_path = path
        with suppress(*RECORD_ERRORS):
            content = record.load_content()
            earlier_path = Path(content["origin"][1][0][0])
            if "source" in content and Path(content["source"]["path"]).resolve() != earlier_path:
                return  # a symlink was removed or points elsewhere now
        if (
            not self.settings.overwrite
            and earlier_path.exists()
            and not earlier_path.samefile(path)
        ):
            raise ValueError(
                f"Its results would replace those of {earlier_path}. Use another directory."
            )

    def _iterate_records(self) -> Iterator[tuple[ImageSource, dict[str, Any]]]:
        """Yield each image that a run with this output directory has recorded, and its record."""
        root = self.settings.output_directory
        for directory, subdirectories, _ in root.walk():
            subdirectories[:] = [
                name for name in subdirectories if (directory / name / RECORDS_DIRECTORY).is_dir()
            ]
            for path in list_records(directory):
                with suppress(*RECORD_ERRORS):
                    source = _deserialize_source((content := load_record(path))["source"])
                    if self._get_record(source).path == path and "outputs" in content:
                        yield source, content

    def _find_current_records(self, report: BatchReport) -> dict[ImageSource, dict[str, Any]]:
        """Return the records of this run's images, and of earlier ones that are up to date."""
        contents = {
            self.inputs[source][0]: self._get_record(source).load_content()
            for source in (*report.done, *report.skipped)
        }
        # Another run may have replaced an image's outputs meanwhile.
        contents = {
            source: content
            for source, content in contents.items()
            if content.get("origin", [None])[0] == self.fingerprint
        }
        seen_keys = {source.key for source in self.inputs}
        seen_names = {source.relative_name for source in self.inputs}
        for source, content in self._iterate_records():
            if source.key in seen_keys or source.relative_name in seen_names:
                continue
            with suppress(*RECORD_ERRORS):
                files = [Path(path) for path, _ in content["origin"][1]]
                if (
                    source.path.exists()
                    and content["origin"] == self._compute_origin(source, files)
                    and is_summary_readable(self._get_record(source).summary_path)
                ):
                    contents[source] = content
                    seen_keys.add(source.key)
        return contents

    def _report_warnings(
        self, report: BatchReport, contents: dict[ImageSource, dict[str, Any]]
    ) -> None:
        corrected_count = 0
        for source in (*report.done, *report.skipped):
            content = contents.get(self.inputs[source][0], {})
            corrected_count += bool(content.get("corrected"))
            if content.get("familiarity", 1) < FAMILIARITY_THRESHOLD:
                report.unfamiliar[source] = content["familiarity"]
        if corrected_count:
            report.notes.append(
                f"{corrected_count} image(s) got the pixel size or axes that were corrected in the "
                "project, because their files state the same values as the corrected ones."
            )


def _serialize_source(source: ImageSource) -> dict[str, Any]:
    return {
        "path": os.fspath(source.path),
        "scene": source.scene,
        "label": source.label,
        "root": source.root and os.fspath(source.root),
        "directory": source.directory,
    }


def _deserialize_source(fields: dict[str, Any]) -> ImageSource:
    paths: dict[str, Any] = {
        "path": Path(fields["path"]),
        "root": fields["root"] and Path(fields["root"]),
    }
    return ImageSource(**fields | paths)
