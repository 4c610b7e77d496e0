"""Run-length encoded objects, and their shape and intensity properties."""
