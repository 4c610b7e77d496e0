"""Processing images on a dask cluster."""

import os
import pickle
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from napari_o2p.kernels import parallel
from napari_o2p.workflows.batch.processing import BatchReport, process_sources
from napari_o2p.workflows.batch.sources import ImageSource

DEVICE_VARIABLE = "O2P_DEVICE"
POLL_SECONDS = 0.2

SourceProcessor = Callable[..., bool | None]


def process_on_cluster(
    address: str,
    sources: Sequence[ImageSource],
    process_source: SourceProcessor,
    shared_paths: Sequence[Path],
) -> BatchReport:
    """Run `process_sources` on workers, which must see the absolute `shared_paths`.

    Each image is one task, ``process_source(source, allow_large=False)``. If that returns None,
    `process_source` runs in this process, and the cluster computes the image's tiles. The workers
    have this process's ``O2P_DEVICE`` for the duration of the run.
    """
    try:
        from distributed import Client, WorkerPlugin
    except ImportError as error:
        raise ValueError("--scheduler needs the 'cluster' extra of napari-o2p.") from error

    class DevicePlugin(WorkerPlugin):
        """A plugin, so that it also reaches workers that join during the run."""

        def __init__(self, device: str) -> None:
            self.name, self.device = f"o2p-device-{uuid.uuid4().hex}", device

        def setup(self, worker: object) -> None:
            self.previous_device = _set_device(self.device)

        def teardown(self, worker: object) -> None:
            _set_device(self.previous_device)

    with Client(address) as client, ExitStack() as stack:
        # Zarr reads missing chunks as zeros, so a missing directory would raise no error later.
        directories = list({str(path if path.is_dir() else path.parent) for path in shared_paths})
        for worker, missing in client.run(_find_missing_directories, directories).items():
            if missing:
                raise ValueError(
                    f"The worker {worker} cannot see {missing[0]}. Keep the images and the output "
                    "directory on storage that all workers have under the same path."
                )
        if device := os.environ.get(DEVICE_VARIABLE):
            client.register_plugin(plugin := DevicePlugin(device))
            stack.callback(client.unregister_worker_plugin, plugin.name)
        # As bytes, so that dask neither traverses it nor sends it with every task.
        payload = pickle.dumps((process_source, list(sources)))
        shared = client.submit(pickle.loads, payload, pure=False)
        tasks = client.map(_run_task, range(len(sources)), shared=shared, pure=False)
        futures = dict(zip(sources, tasks, strict=True))

        def collect_result(source: ImageSource) -> bool | None:
            while not futures[source].done():
                parallel.check_cancelled()
                with suppress(TimeoutError):
                    futures[source].exception(timeout=POLL_SECONDS)
            was_processed = futures[source].result()
            return process_source(source) if was_processed is None else was_processed

        return process_sources(sources, collect_result)


def _set_device(device: str | None) -> str | None:
    """Set or unset the device of this process, and return the previous one."""
    previous_device = os.environ.pop(DEVICE_VARIABLE, None)
    if device is not None:
        os.environ[DEVICE_VARIABLE] = device
    return previous_device


def _find_missing_directories(directories: list[str]) -> list[str]:
    return [directory for directory in directories if not Path(directory).is_dir()]


def _run_task(index: int, shared: tuple[SourceProcessor, list[ImageSource]]) -> bool | None:
    process_source, sources = shared
    with parallel.execution_context(1):  # the cluster's own settings decide the load
        return process_source(sources[index], allow_large=False)
