"""The generalist U-Net in torch, with its input normalization and its loss."""

import numpy as np
import torch
from blur import blur_images
from torch import nn
from torch.nn import functional as F

WIDTHS = (16, 32, 64, 96, 128)
ENCODER_DEPTHS = (0, 1, 2, 2, 5)  # convolutions of each level, after the first
DECODER_DEPTHS = (1, 2, 2, 2)
CLASSES = ("background", "body", "outline", "core")
OUTPUTS = (*CLASSES, "flow_y", "flow_x", "relative_depth", "log_diameter", "line")
CORE_DEPTH = 0.45
NORMALIZATION_SIGMA = 24.0
LOG_REFERENCE_DIAMETER = 3.0
RESIDUAL_GAIN = 0.5


def normalize_contrast(images, floors):
    """Subtract the local mean, and divide by the local mean absolute deviation plus `floors`."""
    sigmas = torch.full_like(floors, NORMALIZATION_SIGMA)
    centred = images - blur_images(images, sigmas)
    deviation = blur_images(centred.abs().mean(1, keepdim=True), sigmas)
    return 1.5 * torch.asinh(0.5 * centred / (deviation + floors))


class Convolution(nn.Conv2d):
    """A rectified 3 x 3 convolution. A square one is residual, with the identity in its kernel."""

    def __init__(self, input_count, output_count, stride=1):
        super().__init__(input_count, output_count, 3, stride, 1)
        nn.init.kaiming_normal_(self.weight)
        nn.init.zeros_(self.bias)
        identity = torch.zeros_like(self.weight)
        self.gain = RESIDUAL_GAIN if input_count == output_count else 1.0
        if input_count == output_count:
            nn.init.dirac_(identity)
            self.weight.data *= 0.5
        self.register_buffer("identity", identity, persistent=False)

    def get_kernel(self):
        return torch.add(self.identity, self.weight, alpha=self.gain)

    def forward(self, features):
        return F.relu(F.conv2d(features, self.get_kernel(), self.bias, self.stride, 1), True)


def make_stack(width, depth):
    return [Convolution(width, width) for _ in range(depth)]


class UNet(nn.Module):
    """Maps normalized (batch, 3, height, width) images to `OUTPUTS`."""

    def __init__(self):
        super().__init__()
        levels = zip((3, *WIDTHS), WIDTHS, ENCODER_DEPTHS, strict=False)
        self.encoders = nn.ModuleList(
            nn.Sequential(Convolution(a, b, 1 if a == 3 else 2), *make_stack(b, depth))
            for a, b, depth in levels
        )
        pairs = zip(WIDTHS[1:], WIDTHS, strict=False)
        self.projections = nn.ModuleList(nn.Conv2d(a, b, 1) for a, b in pairs)
        self.decoders = nn.ModuleList(
            nn.Sequential(*make_stack(*level))
            for level in zip(WIDTHS, DECODER_DEPTHS, strict=False)
        )
        self.head = nn.Conv2d(WIDTHS[0], 16, 1)  # a multiple of 8 is faster than len(OUTPUTS)

    def forward(self, features):
        skips = []
        for encoder in self.encoders:
            skips.append(features := encoder(features))
        for level in reversed(range(len(self.decoders))):
            coarse = self.projections[level](features).permute(0, 2, 3, 1)[:, :, None, :, None]
            fine = skips[level].permute(0, 2, 3, 1).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
            merged = (fine + coarse).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
            features = self.decoders[level](merged)
        return self.head(features)[:, : len(OUTPUTS)]

    @torch.no_grad()
    def import_arrays(self, arrays):
        """Set the weights from the result of `export_arrays`."""
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.copy_(torch.from_numpy(arrays[f"{name}.kernel"]).permute(3, 2, 0, 1))
                layer.bias.copy_(torch.from_numpy(arrays[f"{name}.bias"]))
            if isinstance(layer, Convolution):
                layer.weight.sub_(layer.identity).div_(layer.gain)

    def export_arrays(self):
        """Return float16 (rows, columns, inputs, outputs) kernels and biases, by layer name."""
        arrays = {}
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Conv2d):
                kernel = layer.get_kernel() if isinstance(layer, Convolution) else layer.weight
                arrays[f"{name}.kernel"] = kernel.permute(2, 3, 1, 0)
                arrays[f"{name}.bias"] = layer.bias
        return {
            name: np.ascontiguousarray(array.detach().cpu().half())
            for name, array in arrays.items()
        }


def encode_targets(targets, lines):
    """Return (values, weights), each with a channel for each of `OUTPUTS`.

    `targets` are those of `targets.compute_targets`, and `lines` is the coverage by lines.
    """
    flow, depth, relative_depth, log_diameter = targets.float().split([2, 1, 1, 1], dim=1)
    is_object, is_outline = depth > 0, (depth > 0) & (depth < 1.2)
    is_core = (
        is_object
        & ~is_outline
        & (relative_depth * (depth - 1) > CORE_DEPTH * (depth - relative_depth))
    )
    classes = [~is_object, is_object & ~is_outline & ~is_core, is_outline, is_core]
    log_size = log_diameter - LOG_REFERENCE_DIAMETER
    values = torch.cat([*classes, flow, relative_depth, log_size, lines * ~is_object], dim=1)
    # Pixels near outlines count more, as do small objects.
    class_weights = 0.6 + 2.5 * F.avg_pool2d(is_outline.float(), 5, 1, 2)
    object_weights = is_object * torch.exp(-0.6 * log_size).clamp(0.5, 2)
    line_weights = 0.2 + F.max_pool2d(lines, 5, 1, 2)
    weights = [class_weights] * 4 + [1.5 * object_weights] * 2
    weights += [3 * object_weights + 1.0 * ~is_object, 0.4 * object_weights, 0.6 * line_weights]
    return values, torch.cat(weights, dim=1)


def compute_losses(outputs, values, weights):
    """Return the loss of each of `OUTPUTS`."""
    logits, regression, line = outputs.float().contiguous().split([4, 4, 1], dim=1)
    losses = [
        -values[:, :4] * F.log_softmax(logits, dim=1),
        F.mse_loss(regression, values[:, 4:8], reduction="none"),
        F.binary_cross_entropy_with_logits(line, values[:, 8:], reduction="none"),
    ]
    return (torch.cat(losses, dim=1) * weights).mean((0, 2, 3))
