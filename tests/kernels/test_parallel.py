import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_o2p.kernels import parallel


@given(st.integers(0, 99), st.integers(1, 8), st.integers(0, 3), st.integers(1, 2))
def test_chunks_cover_the_range_and_are_aligned(count, grain, limit, workers):
    ranges = []
    with parallel.execution_context(workers):
        parallel.run_in_chunks(
            lambda *bounds: ranges.append(range(*bounds)),
            count,
            grain=grain,
            max_chunk_size=limit * grain,
        )
    assert sorted(n for chunk in ranges for n in chunk) == list(range(count))
    assert all(
        chunk.start % grain == 0 and len(chunk) <= (limit * grain or count) for chunk in ranges
    )


def test_progress_is_monotonic_on_the_calling_thread_and_can_cancel():
    reports, processed = [], []
    with parallel.execution_context(
        progress=lambda step, total: reports.append((step / total, threading.get_ident()))
    ):
        parallel.map_sequentially(
            lambda _: parallel.map_in_threads(abs, range(50), report_progress=True), range(5)
        )
    fractions, threads = zip(*reports, strict=True)
    assert list(fractions) == sorted(fractions) and fractions[-1] == 1 and len(fractions) > 3
    assert set(threads) == {threading.get_ident()}

    def cancel_after_start(step, _):
        if step:
            raise KeyError

    with pytest.raises(KeyError), parallel.execution_context(progress=cancel_after_start):
        parallel.map_sequentially(processed.append, range(100))
    assert len(processed) < 100
