"""Studies over simulated data."""
