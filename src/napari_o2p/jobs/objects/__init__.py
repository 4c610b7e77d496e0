"""The objects job: instance segmentation and classification."""
