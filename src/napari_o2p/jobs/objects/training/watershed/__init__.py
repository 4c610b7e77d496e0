"""The training stages of the watershed pipeline."""
