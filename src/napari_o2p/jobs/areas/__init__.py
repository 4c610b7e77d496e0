"""The areas job: a class for every pixel."""
