"""Intensity normalization: mapping a frame's range and shading to those in training."""
