"""The regions job: a class for each region of a given segmentation."""
