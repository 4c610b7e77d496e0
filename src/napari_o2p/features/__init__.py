"""Local features: SIFT, LBP, a filter bank and colour."""
