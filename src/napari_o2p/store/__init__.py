"""Model and project files: their schemas, and migrations from earlier versions."""
