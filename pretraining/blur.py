"""A Gaussian blur whose sigma differs between the images of a batch."""

import torch


def blur_images(images, sigmas):
    """Blur each of (batch, channels, size, size) `images` with its own (batch, 1, 1, 1) sigma."""
    coordinates = torch.arange(images.shape[-1], device=images.device)
    matrices = torch.softmax(-0.5 * ((coordinates[:, None] - coordinates) / sigmas) ** 2, dim=-1)
    return matrices @ images @ matrices.mT
