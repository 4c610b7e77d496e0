"""The inference stages that only the CPMC pipeline uses."""
