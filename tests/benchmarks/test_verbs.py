import inspect
import subprocess
import sys

import pytest

import bayesdsl as bd
from benchmarks.speed.launch import CHECKOUT
from benchmarks.verbs.cases import CASES

STATEMENTS = {"sample", "observe", "deterministic", "factor", "index"}  # timed as part of `model`
PICTURES_OF_RESULTS = {"plot.calibration", "plot.decision", "plot.goodness_of_fit", "plot.risk"}


def test_every_public_verb_has_a_case():
    modules = {"": bd, "priors.": bd.priors, "plot.": bd.plot}
    verbs = {
        prefix + name
        for prefix, module in modules.items()
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    }
    timed = {name.partition(",")[0] for name in CASES}
    assert timed == verbs - STATEMENTS - PICTURES_OF_RESULTS | {"Fit.summary", "Fit.save"}


@pytest.mark.slow
def test_the_command_prints_a_row_of_six_times():
    command = [sys.executable, "-m", "benchmarks.verbs", "interval"]
    *_, row = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=True).stdout.splitlines()
    name, *times = row.strip("| ").split(" | ")
    assert name == "`interval`"
    assert len(times) == 6
    assert min(map(float, times)) >= 0
