"""Whole tasks on top of the jobs: batches, evaluation and measurements."""
