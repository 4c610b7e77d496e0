"""The three jobs, each in its own package, and what they share."""
