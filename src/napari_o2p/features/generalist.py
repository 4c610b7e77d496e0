"""The filter bank together with the outputs of the generalist network, as one feature."""

import hashlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np

from napari_o2p.features import unet
from napari_o2p.features.feature import FilterResponses
from napari_o2p.features.filters import FilterBank
from napari_o2p.validation import check_shape, check_value

# An entry lives while a trainer references it, so retraining does not run the network again.
_outputs_by_digest: WeakValueDictionary[tuple[object, ...], np.ndarray] = WeakValueDictionary()
# This keeps the latest small outputs alive, for clicks and corrections on the image in view.
_recent_outputs: deque[np.ndarray] = deque(maxlen=6)
MAX_RECENT_PIXELS = 600**2


@dataclass(frozen=True)
class GeneralistBank(FilterBank):
    """The filters of a 2D image, followed by `unet.OUTPUTS`.

    `channel_weights` has a row for each of the network's three inputs, and a column for each
    channel. If it is empty, channels are assigned to the inputs in round-robin order.
    """

    name = "generalist"
    version = unet.VERSION

    channel_weights: tuple[tuple[float, ...], ...] = ()

    def get_output_names(self, channels: int, ndim: int) -> tuple[str, ...]:
        check_value(ndim == 2, "inputs.ndim", ndim, "2 for the generalist network")
        return (*super().get_output_names(channels, ndim), *unet.OUTPUTS)

    def __call__(
        self,
        pixels: np.ndarray,
        aspect: Sequence[float] | None = None,
        out: np.ndarray | None = None,
    ) -> FilterResponses:
        names = self.get_output_names(len(pixels), pixels.ndim - 1)
        out = np.empty((len(names), *pixels.shape[1:]), np.float32) if out is None else out
        self.filter_bank(pixels, aspect, out[: -len(unet.OUTPUTS)])
        out[-len(unet.OUTPUTS) :] = self.compute_network_outputs(pixels)
        return FilterResponses(names, out)

    @property
    def filter_bank(self) -> FilterBank:
        return FilterBank(self.stride, self.scales, self.textures)

    def compute_network_outputs(self, pixels: np.ndarray) -> np.ndarray:
        """Return the (outputs, height, width) `unet.OUTPUTS`, which must not be modified."""
        inputs = np.ascontiguousarray(self._mix_channels(pixels))
        key = inputs.shape, hashlib.sha256(inputs.data).digest()
        outputs = _outputs_by_digest.get(key)
        if outputs is None:
            outputs = _outputs_by_digest[key] = unet.load_network().predict_outputs(inputs)
            if outputs[0].size <= MAX_RECENT_PIXELS:
                _recent_outputs.append(outputs)
        return outputs

    def _mix_channels(self, pixels: np.ndarray) -> np.ndarray:
        if len(pixels) in (1, unet.INPUT_COUNT):
            return pixels
        weights = np.array(self.channel_weights or make_channel_weights(np.ones(len(pixels))))
        check_shape("channel_weights", weights, (unet.INPUT_COUNT, len(pixels)))
        return np.tensordot(weights.astype(np.float32), pixels, 1)


def make_channel_weights(relevances: np.ndarray) -> tuple[tuple[float, ...], ...]:
    """Assign channels to the network's inputs in round-robin order of decreasing relevance.

    Each input is a weighted sum. With two channels, the third input is their mean.
    """
    order = np.argsort(-relevances, kind="stable")
    weights = np.zeros((unet.INPUT_COUNT, len(relevances)))
    weights[np.arange(len(order)) % unet.INPUT_COUNT, order] = relevances[order]
    weights[len(order) :] = relevances / len(order)
    return tuple(map(tuple, (weights / np.linalg.norm(weights, axis=1).max()).tolist()))
