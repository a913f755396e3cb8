"""The summary of posteriordb's reference draws."""

import json
import zipfile

import numpy as np
import pytest
from scipy import stats

from benchmarks import posteriordb_reference


def test_normal_draws_in_posteriordbs_format_get_their_known_figures_under_our_names(tmp_path):
    rng, means = np.random.default_rng(0), {"theta1[2]": 0, "theta2[1]": 10, "mu[1]": 20, "alpha1": 30}
    chains = [{name: rng.normal(mean, 2, 1000).tolist() for name, mean in means.items()} for _ in range(10)]
    with zipfile.ZipFile(tmp_path / "hmm_example-hmm_example.json.zip", "w") as archive:
        archive.writestr("hmm_example-hmm_example.json", json.dumps(chains))
    posteriordb_reference.main([str(tmp_path), str(tmp_path), "hmm_example"])
    found = json.loads((tmp_path / "reference.json").read_text())["hmm_example"]
    assert list(found) == ["P[0,1]", "P[1,0]", "mu[0]", "alpha1"]
    for figures, mean in zip(found.values(), means.values(), strict=True):
        law = stats.norm(mean, 2)
        of_a_tail = np.sqrt(0.05 * 0.95 / 1000) / law.pdf(law.ppf(0.05))
        errors = {"sd": 2 / np.sqrt(2000), "q05": of_a_tail, "q95": of_a_tail}
        assert figures["se_1000"] == pytest.approx(errors, rel=0.3)  # the density at a tail rests on about 150 draws
        assert figures["mcse"] == pytest.approx(0.02, rel=0.1)
        assert figures["mean"] == pytest.approx(mean, abs=4 * 0.02)
        for name, exact in {"sd": 2, "q05": law.ppf(0.05), "q95": law.ppf(0.95)}.items():
            assert figures[name] == pytest.approx(exact, abs=4 * errors[name] / np.sqrt(10))
