"""A two-stage pixel classifier, whose second stage also takes filtered first-stage outputs.

This is Tu's auto-context. It closes gaps in outlines, and detects the core of an object of uniform
appearance.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from napari_o2p.features.feature import FilterResponses
from napari_o2p.features.filters import FilterBank
from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.learning.feature_stack import FeatureExtractor
from napari_o2p.learning.network import PIXELS_PER_BLOCK, Network, softmax

PIXEL_CLASS_COUNT = 4  # background, and the body, outline and core of objects
CLASS_DEPTHS = np.array([0, 0.7, 0.4, 1], np.float32)  # how deep inside an object each lies
BACKGROUND_DEPTH = 0.01  # the second stage is skipped where the smoothed depth is below this
PIXELS_PER_BATCH = 1 << 14


@dataclass(frozen=True)
class AutoContext:
    """Two networks on the filter responses of `extractor`.

    `second` also takes the responses of the `context` filters to the outputs of `first`.
    """

    method: ClassVar[str] = "auto-context"

    extractor: FeatureExtractor
    first: Network
    context: FilterBank
    second: Network

    def validate_shapes(self, channels: int, ndim: int, classes: int) -> None:
        filter_count = len(self.extractor.bank.get_output_names(channels, ndim))
        context_count = len(self.context.get_output_names(1, ndim))
        self.extractor.validate_filter_count(filter_count)
        self.first.validate_shapes("first", filter_count, classes)
        self.second.validate_shapes("second", filter_count + context_count, classes)

    def classify_pixels(
        self, pixels: np.ndarray, aspect: Sequence[float]
    ) -> tuple[FilterResponses, np.ndarray]:
        """Return the filter responses of `pixels`, and their (classes, *shape) probabilities."""
        responses = self.extractor.bank(pixels, aspect)
        return responses, self.predict_probabilities(responses, aspect)

    def predict_probabilities(
        self, responses: FilterResponses, aspect: Sequence[float]
    ) -> np.ndarray:
        """Run the first stage everywhere, and the second on blocks near the foreground."""
        probabilities = predict_pixels(self.first, responses.values)
        context = compute_context(probabilities, self.context, aspect)
        depth = context[self.context.get_output_names(1, len(aspect)).index("smooth 1.5")]
        refine_mask = depth.ravel() > BACKGROUND_DEPTH
        if refine_mask.size < PIXELS_PER_BLOCK:
            return probabilities
        out, filter_rows, context_rows = (
            array.reshape(len(array), -1) for array in (probabilities, responses.values, context)
        )
        block_mask = np.logical_or.reduceat(
            refine_mask, range(0, refine_mask.size, PIXELS_PER_BLOCK)
        )
        # The last block overlaps the previous one, so that all blocks are full.
        block_starts = np.minimum(
            np.flatnonzero(block_mask) * PIXELS_PER_BLOCK, refine_mask.size - PIXELS_PER_BLOCK
        )

        def refine_blocks(start: int, stop: int) -> None:
            starts = block_starts[start:stop]
            scores = self.second.compute_block_scores(filter_rows, context_rows, starts)
            _write_blocks(softmax(scores), starts, refine_mask, out)

        if len(block_starts):
            parallel.run_in_chunks(
                refine_blocks,
                len(block_starts),
                grain=64,
                max_chunk_size=PIXELS_PER_BATCH // PIXELS_PER_BLOCK,
            )
        return probabilities


def predict_pixels(network: Network, features: np.ndarray) -> np.ndarray:
    """Return the (classes, *shape) probabilities for (inputs, *shape) `features`."""
    rows = features.reshape(len(features), -1)
    out = np.empty((network.output_count, features[0].size), np.float32)

    def predict_batch(start: int) -> None:
        batch = slice(start, start + PIXELS_PER_BATCH)
        out[:, batch] = softmax(network.compute_scores(rows, None, batch))

    parallel.map_in_threads(predict_batch, range(0, out.shape[1], PIXELS_PER_BATCH))
    return out.reshape(-1, *features.shape[1:])


def compute_context(
    probabilities: np.ndarray, bank: FilterBank, aspect: Sequence[float]
) -> np.ndarray:
    """Filter the expected depth of each pixel inside an object."""
    return bank(np.tensordot(CLASS_DEPTHS, probabilities, 1)[None], aspect).values


@kernel
def _write_blocks(
    values: np.ndarray, starts: np.ndarray, mask: np.ndarray, out: np.ndarray
) -> None:
    """Copy each block of columns in `values` to its start in `out`, where `mask` is set."""
    for k in range(len(out)):
        for n, start in enumerate(starts):
            source, target = values[k, n * PIXELS_PER_BLOCK :], out[k, start:]
            block_mask = mask[start:]
            for j in range(PIXELS_PER_BLOCK):
                target[j] = source[j] if block_mask[j] else target[j]
