"""Measurements of speed and accuracy. They are run from a checkout, and are not installed with the library."""
