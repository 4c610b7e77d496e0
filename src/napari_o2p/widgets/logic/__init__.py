"""What the widgets do to layers. Nothing here needs Qt, so it also runs on a ``ViewerModel``."""
