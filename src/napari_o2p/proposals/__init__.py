"""Proposal generators for candidate objects, and a cut that is seeded by clicks."""
