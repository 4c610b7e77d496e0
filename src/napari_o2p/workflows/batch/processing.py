"""Processing many images, so that a failure affects only its own image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from napari_o2p.kernels import parallel
from napari_o2p.kernels.parallel import Cancelled
from napari_o2p.workflows.batch.sources import ImageSource, escape_undecodable, format_excluded

SMALL_FILE_BYTES = 2 << 20


@dataclass
class BatchReport:
    """The outcome of a run.

    Attributes
    ----------
    done, skipped : list of ImageSource
        The images that were processed, and those whose outputs were up to date.
    failed, excluded : dict
        The reason for each image that failed, and for each file that is not an input.
    unfamiliar : dict
        The familiarity of each image that is unlike the training images.
    notes : list of str
    """

    done: list[ImageSource] = field(default_factory=list)
    skipped: list[ImageSource] = field(default_factory=list)
    failed: dict[ImageSource, str] = field(default_factory=dict)
    excluded: dict[Path, str] = field(default_factory=dict)
    unfamiliar: dict[ImageSource, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [
            f"{len(self.done)} done, {len(self.skipped)} already done, {len(self.failed)} failed."
        ]
        lines += [f"  {source}: {reason}" for source, reason in self.failed.items()]
        if self.unfamiliar:
            lines.append(
                "Unlike the training images; check their channel, focus and stain, or annotate "
                "them and train again:"
            )
            ranked = sorted(self.unfamiliar.items(), key=lambda item: item[1])
            lines += [f"  {source}: familiarity {value:.2f}" for source, value in ranked]
        return "\n".join(lines + self.notes + format_excluded(self.excluded))


def process_sources(
    sources: Sequence[ImageSource], process_source: Callable[[ImageSource], bool | None]
) -> BatchReport:
    """Call `process_source` on each image. It returns False for one that is up to date."""
    report = BatchReport()

    def try_processing(source: ImageSource) -> None:
        try:
            (report.skipped if process_source(source) is False else report.done).append(source)
        except Cancelled:
            raise
        except Exception as error:
            report.failed[source] = escape_undecodable(str(error) or type(error).__name__)

    # Small files each take one thread; a large one takes all threads.
    small_sources = dict.fromkeys(filter(_is_small, sources))
    large_sources = [source for source in sources if source not in small_sources]
    small_fraction = len(small_sources) / len(sources)
    with parallel.execution_context():
        with parallel.progress_range(0, small_fraction):
            parallel.map_in_threads(try_processing, list(small_sources), report_progress=True)
        with parallel.progress_range(small_fraction, 1):
            parallel.map_sequentially(try_processing, large_sources)
    return report


def _is_small(source: ImageSource) -> bool:
    try:
        size = sum(path.stat().st_size for path in source.files or [source.path])
    except OSError:  # the error is reported when the file is read
        return True
    return source.path.is_file() and size < SMALL_FILE_BYTES
