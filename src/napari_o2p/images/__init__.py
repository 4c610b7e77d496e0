"""Images and labels: their axes, calibration, intensity, planes and tiles."""
