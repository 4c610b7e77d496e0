"""Training for the objects job. Inference is in the parent package."""
