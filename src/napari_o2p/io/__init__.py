"""Reading and writing image files and tables."""
