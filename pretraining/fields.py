"""Random scalars, colours and textures for a batch of scenes, in torch."""

import math

import torch
from layouts import GEOMETRY, MAX_OBJECT_COUNT
from torch.nn import functional as F


def compute_gradient(images):
    padded = F.pad(images, (1, 1, 1, 1), "replicate")
    along_y = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    return along_y / 2, (padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]) / 2


def standardize(images):
    centred = images - images.mean((2, 3), keepdim=True)
    return centred / (centred.square().mean((1, 2, 3), keepdim=True).sqrt() + 1e-6)


class SceneBatch:
    """A batch of scenes. Each of `GEOMETRY` is an attribute of shape (batch, 1, size, size).

    Scalars have shape (batch, 1, 1, 1), so every scene draws its own. `photos` is a
    (1, 3, height, width) atlas from which textures are cut.
    """

    def __init__(self, geometry, photos):
        self.count, self.size, self.device = len(geometry), geometry.shape[-1], geometry.device
        self.photos = photos
        for name, values in zip(GEOMETRY, geometry.float().split(1, dim=1), strict=False):
            setattr(self, name, values)
        self.foreground = (self.index > 0).float()
        self.is_confluent = (self.foreground.mean((2, 3), keepdim=True) > 0.6).float()
        self.saturation = self.sample_flag(0.5) * self.sample_uniform()
        self.x = torch.arange(self.size, device=self.device).float()
        self.y = self.x[:, None]

    def sample_uniform(self, low=0.0, high=1.0):
        return low + (high - low) * torch.rand(self.count, 1, 1, 1, device=self.device)

    def sample_log_uniform(self, low, high):
        return self.sample_uniform(math.log(low), math.log(high)).exp()

    def sample_flag(self, probability):
        return (self.sample_uniform() < probability).float()

    def sample_sign(self, positive_probability=0.5):
        return 2 * self.sample_flag(positive_probability) - 1

    def sample_normal(self, channel_count=1):
        return torch.randn(self.count, channel_count, 1, 1, device=self.device)

    def sample_colour(self):
        """Return a direction in colour space with a root mean square of 1."""
        colour = self.sample_normal() + self.saturation * self.sample_normal(3)
        return colour / (colour.square().mean(1, keepdim=True).sqrt() + 1e-6)

    def sample_tint(self):
        """Return positive channel gains near 1."""
        return torch.exp(0.6 * self.saturation * self.sample_normal(3))

    def sample_per_object(self, channel_count=1):
        """Return maps with a standard normal constant on each object."""
        table = torch.randn(self.count, channel_count, MAX_OBJECT_COUNT + 1, device=self.device)
        index = self.index.long().flatten(2).expand(-1, channel_count, -1)
        return table.gather(2, index).unflatten(2, (self.size, self.size))

    def sample_noise(self, min_wavelength=2.0, max_wavelength=40.0):
        """Return a standardized Gaussian field with a random power spectrum and anisotropy."""
        along_y = torch.fft.fftfreq(self.size, device=self.device)[:, None]
        along_x = torch.fft.rfftfreq(self.size, device=self.device)
        angle = self.sample_uniform(0, math.pi)
        stretch = torch.exp(self.sample_flag(0.25) * self.sample_uniform(0, 1.2))
        frequency = torch.hypot(
            (along_x * angle.cos() + along_y * angle.sin()) * stretch,
            (along_y * angle.cos() - along_x * angle.sin()) / stretch,
        )
        wavelength = self.sample_log_uniform(min_wavelength, max_wavelength)
        amplitude = (1 + (frequency * wavelength) ** 2) ** -self.sample_uniform(0.6, 2.5)
        amplitude = amplitude * torch.exp(-((frequency * min_wavelength / 2) ** 2))
        spectrum = torch.randn(amplitude.shape, dtype=torch.complex64, device=self.device)
        return standardize(torch.fft.irfft2(spectrum * amplitude))

    def sample_photo(self):
        """Return a standardized, randomly rotated and zoomed crop of the atlas, in colour."""
        angle, zoom = self.sample_uniform(0, 7)[:, 0], self.sample_log_uniform(0.35, 1.6)[:, 0]
        x = zoom * (self.x * angle.cos() + self.y * angle.sin()) * 2 / self.photos.shape[3]
        y = zoom * (self.y * angle.cos() - self.x * angle.sin()) * 2 / self.photos.shape[2]
        grid = torch.stack([a + self.sample_uniform(-1, 1)[:, 0] for a in (x, y)], dim=-1)
        photos = self.photos.expand(self.count, -1, -1, -1)
        crops = F.grid_sample(photos, grid, padding_mode="reflection", align_corners=False)
        return standardize(torch.lerp(crops.mean(1, keepdim=True), crops, self.saturation))

    def sample_texture(self, max_wavelength=30.0):
        """Return clouds, spots, ridges or speckles, of about unit variance."""
        noise, kind = self.sample_noise(2, max_wavelength), self.sample_uniform()
        spots = 3 * (noise - self.sample_uniform(0.7, 1.8)).clamp(0, 1)
        ridges = 2.5 * torch.exp(-5 * noise.abs()) - 0.6
        speckles = noise * torch.exp(0.6 * self.sample_noise(8, 60) - 0.3)
        sparse = torch.where(kind < 0.85, spots, ridges) * self.sample_sign()
        return torch.where(kind < 0.4, noise, torch.where(kind < 0.65, speckles, sparse))

    def sample_object_texture(self):
        """Return a texture that is discontinuous between objects, and may have stripes."""
        mixing = 1.5 * self.sample_per_object()
        texture = mixing.cos() * self.sample_texture(20) + mixing.sin() * self.sample_texture(20)
        angle = 3 * self.sample_per_object()
        phase = (self.x * angle.cos() + self.y * angle.sin()) * self.sample_log_uniform(0.4, 2)
        stripes = torch.sin(phase + self.sample_uniform(0, 2) * self.sample_noise(8, 60))
        strength = torch.exp(self.sample_uniform(0, 0.6) * self.sample_per_object())
        return (texture + self.sample_flag(0.12) * 1.5 * stripes) * strength

    def sample_background_texture(self):
        return torch.lerp(self.sample_texture(60), self.sample_photo(), self.sample_flag(0.3))

    def sample_rim(self, min_width=0.6, max_width=2.5):
        """Return the objects' outer pixels, with gaps."""
        width = self.sample_log_uniform(min_width, max_width)
        continuity = (1 + self.sample_log_uniform(0.1, 1.6) * self.sample_noise(6, 50)).clamp(0, 2)
        depth = torch.lerp(self.amodal_depth, self.depth, self.sample_flag(0.7))
        return torch.exp(-(((depth - 0.7) / width) ** 2)) * continuity * self.foreground

    def sample_nucleus(self):
        distance = self.nucleus_distance + self.sample_uniform(0, 0.08) * self.sample_noise(6, 30)
        nucleus = torch.sigmoid((self.sample_uniform(0.3, 0.75) - distance) * 18)
        return nucleus * (self.amodal_depth > 1.5)

    def sample_dome(self):
        """Return a profile between flat and hemispherical, which is 1 at an object's centre."""
        hemisphere = (1 - (1 - self.amodal_relative_depth) ** 2).clamp(min=0).sqrt()
        return torch.lerp(self.foreground, hemisphere, self.sample_uniform())

    def project_gradient(self, images):
        along_y, along_x = compute_gradient(images)
        azimuth = self.sample_uniform(0, 2 * math.pi)
        return along_y * azimuth.cos() + along_x * azimuth.sin()
