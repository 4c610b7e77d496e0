"""Results derived from other results: particles, filters, edits and chained models."""
