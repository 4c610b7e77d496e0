"""Image formation: several kinds of contrast, then clutter, optics and a camera.

Each `render_` function returns (batch, 3, size, size) images in which objects have a contrast
of about 1.
"""

import torch
from blur import blur_images
from fields import SceneBatch, compute_gradient, standardize
from layouts import GEOMETRY
from torch.nn import functional as F


def render_background(scenes, max_amplitude):
    amplitude = max_amplitude * scenes.sample_uniform() ** 2
    return amplitude * scenes.sample_colour() * scenes.sample_background_texture()


def render_generic(scenes):
    """Any combination of body, rim, nucleus, texture, halo and relief, in any colours."""
    s = scenes
    contrast, is_rim_only = s.sample_colour(), s.sample_flag(0.25)
    gain = torch.exp(s.sample_uniform(0, 0.5) * s.sample_per_object())
    body = contrast * (1 - is_rim_only * s.sample_uniform(0.7, 1)) * gain * s.sample_dome()
    variation = s.sample_per_object() + s.saturation * s.sample_per_object(3)
    body = body + s.sample_flag(0.4) * s.sample_uniform(0, 0.8) * variation
    has_rim = torch.maximum(is_rim_only, s.is_confluent * s.sample_flag(0.7))
    rim_gain = torch.maximum(
        has_rim * s.sample_uniform(0.5, 1.5), s.sample_flag(0.4) * s.sample_uniform()
    )
    body = body + rim_gain * s.sample_colour() * s.sample_rim()
    nucleus = s.sample_nucleus() * (1 + 0.3 * s.sample_per_object())
    body = body + s.sample_flag(0.3) * s.sample_uniform(0.3, 1.2) * s.sample_colour() * nucleus
    midrib = torch.sigmoid((s.amodal_relative_depth - 0.85) * 20)
    body = body + s.sample_flag(0.1) * 0.3 * s.sample_colour() * midrib
    texture = s.sample_object_texture()
    body = body + 0.4 * s.sample_uniform() ** 1.5 * (contrast + 0.5 * s.sample_colour()) * texture
    halo = torch.exp(-s.outside_distance / s.sample_log_uniform(1, 10))
    halo = halo * (1 + 0.4 * s.sample_noise(8, 50)) * s.sample_flag(0.35) * s.sample_uniform(0, 0.6)
    background = halo * s.sample_colour() + render_background(s, 0.6)
    images = torch.lerp(background, body, s.foreground)
    height = s.amodal_depth ** s.sample_uniform(0.3, 0.8) * (
        1 + s.sample_uniform(0, 0.15) * texture
    )
    relief = s.project_gradient(blur_images(height, s.sample_uniform(0.5, 1.5)))
    return images + s.sample_flag(0.3) * s.sample_uniform(0.3, 2) * relief


def render_stain(scenes):
    """Fluorescence or, inverted, absorption: additive signal with out-of-focus haze."""
    s = scenes
    gain = torch.exp(s.sample_uniform(0.1, 0.7) * s.sample_per_object())
    density = s.sample_dome() * torch.exp(s.sample_uniform(0.03, 0.4) * s.sample_object_texture())
    overlap = (s.thickness - s.amodal_relative_depth.sqrt()).clamp(min=0)
    density = density + s.sample_flag(0.5) * overlap * s.sample_uniform(0.3, 1)
    seam = s.sample_rim(0.6, 1.8) * torch.maximum(
        s.sample_uniform(-0.4, 0.5), 0.4 * s.is_confluent - 0.4 * (1 - s.is_confluent)
    )
    nucleus = s.sample_nucleus()
    density = (
        density * (1 - seam).clamp(min=0) * (1 - s.sample_flag(0.3) * s.sample_uniform() * nucleus)
    )
    tint = s.sample_tint() ** 2 * torch.exp(
        s.sample_flag(0.3) * s.saturation * s.sample_per_object(3)
    )
    images = gain * density * tint / tint.mean(1, keepdim=True)
    counterstain = s.sample_flag(0.5) * s.saturation * 2 * s.sample_tint() ** 2 * nucleus
    images = images + counterstain.clamp(max=3)
    haze = blur_images(images, s.sample_log_uniform(3, 16)) * (1 + 0.2 * s.sample_texture())
    tissue = torch.exp(0.4 * s.sample_background_texture()) * s.sample_uniform() ** 2 * 0.5
    tissue = tissue * (1 - s.foreground * s.sample_uniform()) * s.sample_tint()
    images = images + s.sample_uniform() ** 2 * 1.2 * haze + s.sample_flag(0.6) * tissue
    absorption = 1.5 * torch.exp(-images * s.sample_uniform(0.5, 1.5))
    return torch.lerp(images, absorption, s.sample_flag(0.35))


def render_transmitted_light(scenes):
    """Phase contrast with halo and shade-off, DIC, or defocused bright field."""
    s = scenes
    gain = torch.exp(s.sample_uniform(0.05, 0.5) * s.sample_per_object())
    is_spread = s.sample_flag(0.45)  # a thin margin round a thick, granular centre
    centre = torch.exp(-0.6 * s.nucleus_distance**2) * s.amodal_relative_depth.sqrt()
    spread = s.sample_uniform(0.15, 0.6) * s.foreground + centre
    spread = spread - s.sample_uniform(-0.1, 0.4) * s.sample_nucleus()
    phase = torch.lerp(s.sample_dome(), spread, is_spread)
    granularity = s.sample_uniform(0.05, 0.35) * torch.maximum(is_spread, s.sample_uniform() ** 2)
    phase = phase * (1 + granularity * s.sample_object_texture())
    phase = phase + s.sample_uniform(-0.3, 0.4) * s.sample_rim() * (1 - s.is_confluent)
    phase = (phase - 0.4 * s.is_confluent * s.sample_rim(0.6, 1.5)) * gain
    phase = phase + s.sample_flag(0.5) * (s.thickness - s.amodal_relative_depth.sqrt()).clamp(min=0)
    phase = phase + s.debris * s.sample_uniform(0, 1) + 0.08 * render_background(s, 1)
    phase = blur_images(phase, s.sample_uniform(0.4, 1))

    shade_off = s.sample_uniform(0.6, 1) * blur_images(phase, s.sample_log_uniform(1.5, 9))
    phase_contrast = 2 * (shade_off - phase)
    is_refractile = (s.sample_per_object() > s.sample_uniform(0.8, 3.5)) * s.foreground
    glow = blur_images(is_refractile * (0.4 + 2 * s.sample_rim(1, 3)), s.sample_uniform(0.8, 2))
    phase_contrast = phase_contrast + 1.5 * glow
    interference = 4 * s.project_gradient(phase) + 0.3 * s.sample_normal() * phase
    defocus = s.sample_uniform(0.7, 2)
    fringes = blur_images(phase, defocus) - blur_images(phase, 1.6 * defocus)
    refraction = torch.hypot(*compute_gradient(phase))
    bright_field = 5 * s.sample_normal() * fringes - s.sample_uniform(0, 3) * refraction
    bright_field = bright_field - s.sample_uniform() ** 2 * 1.5 * phase * s.sample_tint()
    kind = s.sample_uniform()
    return torch.where(
        kind < 0.5, phase_contrast, torch.where(kind < 0.7, interference, bright_field)
    )


def render_surface(scenes):
    """Opaque objects in reflected light or in an SEM, with occlusion and cast shadows."""
    s = scenes
    variation = s.sample_per_object() + 0.6 * s.saturation * s.sample_per_object(3)
    mottling = s.sample_object_texture()
    albedo = s.sample_uniform(0.03, 0.55) * variation + s.sample_uniform(0.02, 0.25) * mottling
    albedo = albedo.exp() * s.sample_tint()
    ground = torch.exp(s.sample_uniform(0.03, 0.5) * s.sample_background_texture())
    ground = ground * s.sample_tint() * torch.exp(s.sample_uniform(-1.6, 0.7) - s.is_confluent)
    radius = s.amodal_depth / s.amodal_relative_depth.clamp(min=0.02)
    dome = (s.amodal_depth * (2 * radius - s.amodal_depth)).clamp(min=0).sqrt()
    dome = torch.minimum(dome, radius * s.sample_uniform(0.3, 1.3)) * s.sample_uniform(0.2, 1)
    bumps = s.sample_noise(4, 40)
    bumps = torch.lerp(bumps, bumps.abs(), s.sample_flag(0.4)) * s.sample_uniform() ** 2 * 1.5
    height = blur_images(dome + bumps * s.foreground, s.sample_uniform(0.5, 1.3))
    tilt = s.sample_uniform(0, 0.3) * s.sample_per_object()
    normal_z = (1 + sum(slope**2 for slope in compute_gradient(height))).rsqrt()
    diffuse = (1 + tilt + s.sample_uniform(0, 1.5) * s.project_gradient(height)) * normal_z
    shading = torch.lerp(torch.ones_like(diffuse), diffuse.clamp(min=0), s.sample_uniform(0.3, 0.9))
    edge_emission = (1 / normal_z).clamp(max=3) ** s.sample_uniform(0.3, 1)
    shading = shading * torch.lerp(torch.ones_like(shading), edge_emission**2, s.sample_flag(0.2))
    elevation = height + s.elevation * s.sample_uniform(3, 20)
    surroundings = blur_images(elevation, s.sample_log_uniform(1.5, 7))
    occlusion = (surroundings - elevation).clamp(min=0) * s.sample_uniform(0.03, 0.4)
    occluder = surroundings + s.project_gradient(surroundings) * s.sample_uniform(2, 8)
    shadow = (
        torch.sigmoid(occluder - elevation - 2.5) * s.sample_flag(0.5) * s.sample_uniform(0, 1.5)
    )
    burial = s.is_confluent * (1 - s.elevation) * s.sample_uniform(0, 1.2)
    images = torch.lerp(ground, albedo, s.foreground) * shading
    highlight = s.sample_flag(0.3) * torch.sigmoid((diffuse - s.sample_uniform(1.05, 1.4)) * 25)
    images = (images + 0.6 * highlight) * torch.exp(-occlusion - shadow - burial)
    return 2 * images.clamp(min=1e-3) ** s.sample_uniform(0.5, 1)


def render_walls(scenes):
    """Objects with a wall: membranes, sheaths, etched grain boundaries, bubbles and vesicles."""
    s = scenes
    colour = s.sample_colour()
    lumen_depth = s.sample_uniform(0.25, 0.6) * (1 + 0.2 * s.sample_per_object())
    lumen_depth = lumen_depth + s.sample_uniform(0, 0.12) * s.sample_noise(5, 30)
    sheath = torch.sigmoid((lumen_depth - s.relative_depth) * s.sample_uniform(10, 30))
    sheath = sheath * (1 - s.sample_uniform(0, 0.8) * s.sample_rim(0.6, 1.3)) * s.foreground
    sheath = sheath * torch.exp(
        s.sample_uniform(0, 0.25) * (s.sample_per_object() + s.sample_texture())
    )
    is_thick = torch.where(
        s.foreground.mean((2, 3), keepdim=True) > 0.9, s.sample_flag(0.2), s.sample_flag(0.65)
    )
    wall = torch.lerp(s.sample_rim(), sheath, is_thick)
    variation = s.sample_per_object() + s.saturation * s.sample_per_object(3)
    interior = s.sample_uniform() ** 2 * 0.35 * (variation + s.sample_object_texture() * colour)
    interior = interior + s.sample_flag(0.25) * 0.6 * s.sample_colour() * s.sample_nucleus()
    matrix = colour * s.sample_uniform(-0.1, 0.7) + render_background(s, 0.35)
    images = torch.lerp(matrix, colour * wall + interior * (1 - 0.7 * wall), s.foreground)
    return images + s.sample_flag(0.25) * s.project_gradient(
        blur_images(wall, s.sample_uniform(0.6, 1.5))
    )


def render_patches(scenes):
    """Objects that differ only in colour and texture, such as grains in polarized light."""
    s = scenes
    saturation = torch.maximum(s.saturation, s.sample_flag(0.4) * s.sample_uniform())
    colours = s.sample_per_object() + saturation * s.sample_per_object(3)
    ramp = s.sample_per_object() * s.sample_noise(30, 100) * s.sample_uniform(0, 0.4)
    texture = s.sample_uniform(0.03, 0.5) * s.sample_object_texture() * s.sample_colour()
    photo = torch.lerp(s.sample_photo(), s.sample_photo(), (s.sample_per_object() > 0).float())
    body = 0.6 * (colours + ramp) + texture + s.sample_flag(0.3) * 0.3 * photo
    body = body + (1 - s.is_confluent) * s.sample_colour() * s.sample_uniform(0.5, 1.5)
    body = body + s.sample_flag(0.4) * 0.5 * s.sample_colour() * s.sample_rim()
    return torch.lerp(render_background(s, 0.5), body, s.foreground)


def add_clutter(scenes, images):
    """Add what is not an object: lines, debris, and the container's edge and exterior."""
    s = scenes
    line_colour = torch.lerp(s.sample_colour(), -s.sample_tint(), s.sample_flag(0.5))
    lines = s.lines * (1 + 0.3 * s.sample_noise(4, 40)).clamp(min=0.2) * s.sample_uniform(0.3, 1.5)
    images = images + line_colour * lines * (1 - s.foreground)
    debris = s.debris * (1 - s.foreground * s.sample_uniform())
    images = images + s.sample_colour() * s.sample_uniform(0.2, 1.5) * debris
    distance = s.container_distance
    is_exterior = torch.sigmoid(-distance / s.sample_log_uniform(0.3, 5)) * (1 - s.foreground)
    exterior = s.sample_colour() * s.sample_log_uniform(0.3, 4) + render_background(s, 0.5)
    images = torch.lerp(images, exterior + images.mean((2, 3), keepdim=True), is_exterior)
    for _ in range(2):
        band = (distance + s.sample_uniform(0, 20) * s.sample_flag(0.6)) / s.sample_log_uniform(
            1, 8
        )
        ridge = s.sample_flag(0.5) * s.sample_uniform(0.2, 2) * torch.exp(-(band**2))
        images = images + ridge * s.sample_colour() * (1 - s.foreground)
    meniscus = torch.exp(-distance.clamp(min=0) / s.sample_uniform(8, 40))
    return images - s.sample_flag(0.4) * s.sample_uniform(0, 2) * meniscus


def apply_camera(scenes, images, strength=1.0):
    """Apply shading, defocus, noise, sharpening, a tone curve and quantization, within 0 to 1."""
    s = scenes
    shading = s.sample_noise(100, 400) * s.sample_uniform() ** 2 * strength
    images = images * torch.exp(0.3 * shading) + 0.6 * shading * s.sample_colour()
    defocus = torch.sigmoid(3 * s.sample_noise(40, 150) - 2) * s.sample_flag(0.25 * strength)
    sharp = blur_images(images, 0.15 + strength * (0.3 + 1.2 * s.sample_uniform() ** 2.5))
    images = torch.lerp(sharp, blur_images(images, s.sample_uniform(1.5, 2.5)), defocus)
    images = images - images.amin((1, 2, 3), keepdim=True)
    noise = torch.randn_like(images[:, :1]) + s.saturation * torch.randn_like(images)
    noise = standardize(blur_images(noise, 0.2 + s.sample_flag(0.4) * s.sample_uniform(0, 0.9)))
    shot_noise = (images / images.mean((1, 2, 3), keepdim=True).clamp(min=0.3)).sqrt()
    noise = noise * torch.lerp(torch.ones_like(images), shot_noise, s.sample_flag(0.5) * 0.8)
    noise = noise + s.sample_flag(0.08) * 0.6 * torch.randn_like(images[:, :1, :, :1])
    images = images + noise * s.sample_log_uniform(0.005, 0.22) * strength
    detail = images - blur_images(images, s.sample_uniform(0.8, 3))
    images = images + s.sample_flag(0.15) * s.sample_uniform(0, 1.5) * detail
    grey = images.mean(1, keepdim=True)
    images = grey + blur_images(images - grey, s.sample_log_uniform(0.2, 1.6))
    coarse = F.avg_pool2d(images, 2)
    low, high = coarse.amin((1, 2, 3), keepdim=True), coarse.amax((1, 2, 3), keepdim=True)
    images = (images - low) / (high - low).clamp(min=0.3 * strength)
    black = s.sample_flag(0.12) * s.sample_uniform(0, 0.2) * strength
    white = 2 - s.sample_flag(0.15) * s.sample_uniform(1, 1.35)
    images = torch.minimum((images - black).clamp(min=0), white) ** torch.exp(
        0.25 * s.sample_normal()
    )
    level_count = s.sample_log_uniform(24, 2000)
    return (images * level_count).round() / level_count


RENDERER_FRACTIONS = {
    render_generic: 0.22,
    render_stain: 0.15,
    render_transmitted_light: 0.23,
    render_surface: 0.16,
    render_walls: 0.16,
    render_patches: 0.08,
}


def sort_by_renderer(geometry):
    """Reorder a batch so that about half of the scenes meet the renderer that suits their layout.

    Piles are surfaces, dense scenes have walls or patches, and thin shapes are translucent.
    """
    elevation, depth, log_diameter = (
        geometry[:, GEOMETRY.index(name)].flatten(1).float()
        for name in ("elevation", "depth", "log_diameter")
    )
    is_pile = ((elevation > 0) & (elevation < 0.65)).any(dim=1)
    is_dense = (depth > 0).float().mean(dim=1) > 0.5
    is_thin = (depth / log_diameter.exp()).sum(dim=1) < 0.15 * (depth > 0).sum(dim=1)
    keys = torch.rand(len(geometry), device=geometry.device)
    preferred = torch.where(is_thin, 0.37 + 0.23 * keys, keys)
    preferred = torch.where(is_dense & ~is_thin, 0.76 + 0.24 * keys, preferred)
    preferred = torch.where(is_pile, 0.6 + 0.16 * keys, preferred)
    return geometry[torch.where(torch.rand_like(keys) < 0.5, preferred, keys).argsort()]


def render_scenes(geometry, photos):
    """Return (batch, 3, size, size) images for a batch of `layouts.sample_geometry` results."""
    counts = [max(1, int(fraction * len(geometry))) for fraction in RENDERER_FRACTIONS.values()]
    counts[0] += len(geometry) - sum(counts)
    groups = [SceneBatch(part, photos) for part in geometry.split(counts)]
    images = [
        render(group).expand(-1, 3, -1, -1)
        for render, group in zip(RENDERER_FRACTIONS, groups, strict=True)
    ]
    scenes = SceneBatch(geometry, photos)
    scenes.saturation = torch.cat([group.saturation for group in groups])
    return apply_camera(scenes, add_clutter(scenes, torch.cat(images))).nan_to_num()
