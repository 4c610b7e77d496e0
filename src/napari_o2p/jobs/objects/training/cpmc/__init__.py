"""The training stages of the CPMC pipeline."""
