"""The napari widgets. They adapt layers and hold no numerics."""
