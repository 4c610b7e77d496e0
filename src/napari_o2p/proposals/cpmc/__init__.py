"""Candidate objects from constrained parametric min-cuts (CPMC) on superpixels."""
