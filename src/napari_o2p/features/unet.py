"""The generalist network: a small U-Net that was pretrained to find objects of any kind.

``pretraining/`` in the repository holds its generator of scenes, and its definition in torch.
"""

from dataclasses import dataclass
from functools import cache
from importlib import resources

import numpy as np
from scipy import special

from napari_o2p.features.feature import FilterResponses
from napari_o2p.kernels.convolution import Convolution, FeatureMap
from napari_o2p.kernels.separable import gaussian_blur, resize_array

VERSION = 1  # of the weights. A stored model needs those that it was trained with.
CLASS_OUTPUTS = ("background", "body", "outline", "core")  # log-probabilities
FLOW_OUTPUTS = ("flow_y", "flow_x")  # towards the centre of the object
OUTPUTS = (*CLASS_OUTPUTS, *FLOW_OUTPUTS, "relative_depth", "log_diameter", "line")
MIN_PROBABILITY = 1e-3  # added to each class, so that annotations can overrule the network
INPUT_COUNT = 3
ALIGNMENT = 16  # pixels. The outputs are equivariant to shifts by multiples of this.
HALO = 80  # pixels; the influence of pixels further away is small
WORKING_DIAMETER, MIN_WORKING_WIDTH = 27.0, 10.0  # pixels, of the median object
REFERENCE_DIAMETER = np.exp(3.0)  # pixels, where the output `log_diameter` is 0
NORMALIZATION_SIGMA = 24.0  # pixels
NORMALIZATION_STRIDE = 4  # pixels, of the grid on which local statistics are computed
CONTRAST_FLOOR = 0.015  # as a fraction of the intensity range. Lower contrast is not amplified.


@dataclass(frozen=True)
class UNet:
    """The layers of each level, from fine to coarse."""

    encoders: list[list[Convolution]]
    projections: list[Convolution]
    decoders: list[list[Convolution]]
    head: Convolution

    def compute_features(self, inputs: np.ndarray) -> FeatureMap:
        """Return the last hidden layer for normalized (3, height, width) `inputs`."""
        channel_count, height, width = inputs.shape
        features = FeatureMap.allocate(height, width, channel_count)
        features.values[...] = np.moveaxis(inputs, 0, -1)
        skips = []
        for encoder in self.encoders:
            for layer in encoder:
                features = layer(features)
            skips.append(features)
        skips.pop()
        for projection, decoder in zip(self.projections[::-1], self.decoders[::-1], strict=True):
            coarse, features = projection(features), skips.pop()
            features.add_upsampled(coarse)
            for layer in decoder:
                features = layer(features)
        return features

    def predict_outputs(self, pixels: np.ndarray) -> np.ndarray:
        """Return the `OUTPUTS` for (1 or 3, height, width) `pixels` from about 0 to 1."""
        inputs = np.broadcast_to(normalize_contrast(pixels), (INPUT_COUNT, *pixels.shape[1:]))
        outputs = self.head(self.compute_features(inputs)).values[..., : len(OUTPUTS)]
        outputs = np.ascontiguousarray(np.moveaxis(outputs, -1, 0))
        logits = outputs[: len(CLASS_OUTPUTS)]
        np.log(special.softmax(logits, axis=0) + MIN_PROBABILITY, out=logits)
        special.expit(outputs[-1], out=outputs[-1])
        return outputs


def get_probabilities(responses: FilterResponses) -> np.ndarray:
    """Return the (4, height, width) class probabilities in `responses` that end with `OUTPUTS`."""
    return np.exp(responses.values[-len(OUTPUTS) :][: len(CLASS_OUTPUTS)]) - MIN_PROBABILITY


def is_background(outputs: np.ndarray) -> np.ndarray:
    return outputs[OUTPUTS.index("background")] > np.log(0.5)


def select_shrink(diameter: float, width: float = np.inf, step: float = 2**0.5) -> float:
    """Return the downscaling factor for objects of this median equivalent `diameter` and `width`.

    It is a power of `step`, so that a further annotation rarely changes it.
    """
    factor = max(min(diameter / WORKING_DIAMETER, width / MIN_WORKING_WIDTH), 1)
    return float(np.round(step ** np.round(np.log(factor) / np.log(step)), 6))


def normalize_contrast(pixels: np.ndarray) -> np.ndarray:
    """Subtract the local mean, and divide by the local mean absolute deviation.

    Being local, this is the same in a tile as in the whole image, and it ignores shading.
    """

    def compute_local_mean(channels: np.ndarray) -> np.ndarray:
        shape = [max(1, round(length / NORMALIZATION_STRIDE)) for length in channels.shape[1:]]
        sigmas = [NORMALIZATION_SIGMA / NORMALIZATION_STRIDE] * 2
        coarse = resize_array(channels, shape)
        return resize_array(gaussian_blur(coarse, sigmas), channels.shape[1:])

    centred = pixels - compute_local_mean(pixels)
    deviation = compute_local_mean(np.abs(centred).mean(axis=0, keepdims=True))
    return 1.5 * np.arcsinh(0.5 * centred / (deviation + CONTRAST_FLOOR))


def build_network(arrays: dict[str, np.ndarray]) -> UNet:
    """Build the network from its kernels and biases, which are named as in torch."""

    def pack_layers(prefix: str) -> list[Convolution]:
        layers = []
        for key, weights in sorted(arrays.items()):
            if key.startswith(prefix) and key.endswith("kernel"):
                size, _, input_count, output_count = weights.shape
                downsamples = size == 3 and INPUT_COUNT < input_count < output_count
                bias = arrays[key.removesuffix("kernel") + "bias"]
                layers.append(Convolution.pack(weights, bias, 2 if downsamples else 1, size == 3))
        return layers

    projections = pack_layers("projections.")
    encoders = [pack_layers(f"encoders.{level}.") for level in range(len(projections) + 1)]
    decoders = [pack_layers(f"decoders.{level}.") for level in range(len(projections))]
    return UNet(encoders, projections, decoders, *pack_layers("head."))


@cache
def load_network() -> UNet:
    path = resources.files("napari_o2p.features") / "weights" / f"generalist_{VERSION}.npz"
    with path.open("rb") as file, np.load(file) as arrays:
        return build_network(dict(arrays))
