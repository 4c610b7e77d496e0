"""Candidate objects from merged watershed basins, in 2D and 3D."""
