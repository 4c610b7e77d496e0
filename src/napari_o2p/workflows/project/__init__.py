"""Projects: the images, annotations, settings and models of the Train widget."""
