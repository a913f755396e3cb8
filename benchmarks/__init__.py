"""Measurements of speed and accuracy. They are run from a checkout, and are not installed with the library."""

import os

os.environ.setdefault("BAYESDSL_CACHE", "")  # compilation is part of what they measure
