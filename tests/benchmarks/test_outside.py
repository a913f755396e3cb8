"""The harness of the benchmark of other people's models. Nothing here asserts a timing."""

import json
import zipfile
from shutil import which

import numpy as np
import pytest

from benchmarks.outside import __main__ as command
from benchmarks.outside.cases import CASES, PEER
from benchmarks.outside.models import for_jags
from benchmarks.outside.results import Results
from benchmarks.speed.engines.jags import read_coda
from benchmarks.speed.jobs import Run
from benchmarks.speed.launch import NoAnswer
from benchmarks.speed.r_dump import dump


def made_up(seed, seconds, shift=0.0, notes=(), count=1000):
    """A run of the model `gp` whose time is all in compiling."""
    logs = np.random.default_rng(seed).normal([0, shift, 0], size=(count, 3))
    return Run({"logs": logs}, {"compile": seconds, "warmup": 1e-9, "sample": 1e-9}, list(notes))


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    """Runs the command on `gp` with the given runs for answers, and gives its status, output and launched engines."""

    def run(ours, theirs, *arguments):
        launched = []

        def launch(job, *_):
            launched.append(job.engine)
            if isinstance(answer := ours if job.engine == "bayesdsl" else theirs, NoAnswer):
                raise answer
            return answer

        monkeypatch.setattr(command, "launch", launch)
        return command.main(["gp", "--out", str(tmp_path), *arguments]), capsys.readouterr().out, launched

    return run


def test_a_loss_is_shown_and_counted(bench):
    status, tables, _ = bench(made_up(0, 8.0), made_up(1, 2.0))
    assert status == 0
    assert "| 8.0 | 2.0 | **0.25** |" in tables
    assert "| 1 of 1 | **0.25** | 1 of 1 |" in tables


@pytest.mark.parametrize(
    ("ours", "remark"),
    [
        (made_up(0, 1.0, shift=0.5), "disagrees on `logs[1]`"),
        (made_up(0, 1.0, notes=["r_hat"]), "reports `r_hat`"),
        (NoAnswer("over 90 s"), "over 90 s"),
    ],
)
def test_an_unsound_fit_has_no_ratio(bench, ours, remark):
    status, tables, _ = bench(ours, made_up(1, 2.0))
    assert status == 1
    assert f"| - | **Not sound**: {remark}" in tables
    assert "| 0 of 1 |" in tables


@pytest.mark.parametrize(
    ("theirs", "shown"),
    [
        (made_up(1, 2.0, shift=5.0, notes=["divergences"]), "| **2.0** | Not compared: NumPyro had divergences"),
        (made_up(1, 2.0, shift=5.0, count=10), "| over 2.0 | over **2.0** | Not compared: NumPyro had a low ESS"),
        (NoAnswer("over 90 s"), "| over 90 s | - | Not compared"),
    ],
)
def test_a_doubtful_peer_is_no_judge(bench, theirs, shown):
    status, tables, _ = bench(made_up(0, 1.0), theirs)
    assert status == 0
    assert shown in tables


def test_results_are_kept_and_one_side_can_run_again(bench):
    ours, theirs = made_up(0, 8.0), made_up(1, 2.0)
    assert bench(ours, theirs, "--minutes", "0")[2] == []
    assert bench(ours, theirs)[2] == ["numpyro", "bayesdsl"]
    assert bench(ours, theirs)[2] == []
    _, tables, launched = bench(made_up(0, 1.0), theirs, "--only", "ours", "--again")
    assert launched == ["bayesdsl"]
    assert "| 1.0 | 2.0 | **2.0** |" in tables
    assert bench(ours, theirs, "--only", "ours", "--seed", "1")[2] == ["bayesdsl"]


def test_a_model_without_its_data_is_skipped(tmp_path, capsys):
    assert command.main(["pump", "--out", str(tmp_path)]) == 0
    assert "data/pump.json.zip" in capsys.readouterr().err


def test_every_model_of_jags_has_its_program():
    assert all(hasattr(for_jags, name) for name, case in CASES.items() if case.engine == "jags")


def test_arrays_go_to_r_and_come_from_jags_with_the_first_index_fastest(tmp_path):
    assert dump({"y": [[1, 2], [np.nan, 4]]}) == '"y" <- structure(c(1, NA, 2, 4), .Dim = c(2, 2))\n'
    (tmp_path / "CODAindex.txt").write_text("s 1 1\nb[1,1] 2 2\nb[2,1] 3 3\nb[1,2] 4 4\nb[2,2] 5 5\n")
    (tmp_path / "CODAchain1.txt").write_text("".join(f"1001  {value}\n" for value in (7, 11, 21, 12, 22)))
    draws = read_coda(tmp_path)
    assert draws["s"].tolist() == [7]
    assert draws["b"].tolist() == [[[11, 12], [21, 22]]]


@pytest.mark.slow
def test_a_straight_line_runs_end_to_end(tmp_path):
    """Beside JAGS where that is installed. Under vague priors the slope's mean is that of least squares."""
    x = np.arange(30.0)
    y = np.random.default_rng(0).normal(2 + 0.5 * x)
    (tmp_path / "data").mkdir()
    with zipfile.ZipFile(tmp_path / "data" / "line.json.zip", "w") as archive:
        archive.writestr("line.json", json.dumps({"x": x.tolist(), "Y": y.tolist()}))
    assert command.main(["line", "--data", str(tmp_path), "--out", str(tmp_path)]) == 0
    for run in ["answer"] + [PEER] * bool(which("jags")):
        slope = Results(tmp_path).get(CASES["line"], run).scalars["b"]
        assert slope["mean"] == pytest.approx(np.polyfit(x, y, 1)[0], abs=0.005)
