"""`import bayesdsl` leaves what is heavy for later, and the collector as it found it."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import gc, sys

frozen = gc.get_freeze_count()
import bayesdsl as bd

heavy = {"scipy.stats", "scipy.optimize", "scipy.interpolate", "h5py", "matplotlib", "bayesdsl.comparison"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
assert gc.isenabled() and gc.get_freeze_count() == frozen
assert all(getattr(bd, name) for name in bd.__all__)
"""


@pytest.mark.slow
def test_what_is_heavy_waits_for_its_first_use():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr
