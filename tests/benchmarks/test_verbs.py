import inspect

import pytest

import bayesdsl as bd
from benchmarks.verbs.__main__ import first_second_and_cached
from benchmarks.verbs.cases import CASES
from benchmarks.verbs.inputs import Inputs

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
def test_a_case_is_called_twice_in_one_process_and_once_in_another(tmp_path):
    times = first_second_and_cached("hpd", Inputs(1, tmp_path))
    assert len(times) == 3
    assert min(times) >= 0
