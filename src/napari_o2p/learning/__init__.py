"""Linear models, a small multilayer perceptron, pixel classifiers and metrics."""
