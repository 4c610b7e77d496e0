"""From local features to descriptors: moments, the matrix logarithm and the power."""
