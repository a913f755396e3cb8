"""`checkpoint=`: however a run is broken, it goes on with the draws of an unbroken one."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from devices.small_models import FAILURES, HOURS, pumps
from sameness import assert_same, assert_same_run

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.sampling import call as checkpoints
from bayesdsl.sampling import chains, progress
from bayesdsl.sampling import fit as fitting

pytestmark = pytest.mark.filterwarnings("ignore::bayesdsl.errors.FitWarning")

PUMPS = pumps()
TESTS = Path(__file__).parents[1]


class Crash(Exception):
    """Ends a run with no last save."""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.nc"


def broken(path, error, after, model=PUMPS, stage="sampling", **call):
    """A run that saves after every block of this stage, and raises after this many of its sweeps."""
    sampled, stages, save_if_due = [], [], checkpoints.Checkpoint.save_if_due

    def saved(self, snapshot, is_warm=True):
        if is_warm or stage == "warm-up":
            save_if_due(self, snapshot, is_warm=is_warm)

    def advance(self, sweeps):
        sampled.append(sweeps * (stages[-1] == stage))
        if sum(sampled) >= after:
            raise error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "SECONDS_APART", 0)
        patch.setattr(checkpoints, "_LARGEST_SHARE", np.inf)
        patch.setattr(chains.Threads, "rows", property(lambda _: 100, lambda *_: None), raising=False)
        patch.setattr(progress.Progress, "advance", advance)
        patch.setattr(progress.Progress, "expect", lambda _, name, *__: stages.append(name))
        patch.setattr(checkpoints.Checkpoint, "save_if_due", saved)
        return bd.fit(model, checkpoint=path, **call)


def started(*arguments, **options):
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(map(str, (TESTS, TESTS.parent)))}
    return subprocess.Popen(
        [sys.executable, "-m", "sampling.checkpointing", *map(str, arguments)], env=environment, **options
    )


@pytest.mark.slow
def test_a_killed_process_goes_on_with_its_own_seed(path):
    process = started("alone", path, stdout=subprocess.PIPE)
    try:
        assert process.stdout.readline() == b"saving\n"
    finally:
        process.kill()
        process.communicate()
    assert len(list(path.parent.iterdir())) == 2
    left = bd.load(path)
    assert left.interrupted
    assert [problem.kind for problem in left.problems] == ["unfinished"]
    call = {"draws": left["alpha"].sizes["draw"] + 100, "thin": 3, "warmup": 200}
    assert_same_run(bd.fit(PUMPS, checkpoint=path, **call), bd.fit(PUMPS, seed=left.seed, **call))
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
@pytest.mark.parametrize("call", [{"ess": 3000}, {"ess": 3000, "chains": 64}], ids=["few", "many"])
def test_a_run_to_an_ess_stops_where_an_unbroken_one_does(path, call):
    whole, stops = bd.fit(PUMPS, seed=0, **call), []
    for is_late in (False, True):
        after = whole.state.sweeps - stops[0].sweeps - 1 if is_late else 1
        with pytest.raises(Crash):
            broken(path, Crash, after, seed=0, **call)
        stops.append(bd.load(path).state)
    assert stops[0].goal < stops[1].goal
    assert_same_run(bd.fit(PUMPS, checkpoint=path, **call), whole)


@pytest.mark.slow
def test_ctrl_c_saves_and_a_finished_checkpoint_is_returned_or_extended(path, monkeypatch):
    cut = broken(path, KeyboardInterrupt, 200, seed=0, draws=600)
    assert cut.interrupted
    assert_same(bd.load(path), cut)
    whole = bd.fit(PUMPS, checkpoint=str(path), draws=600)
    assert_same_run(whole, bd.fit(PUMPS, seed=0, draws=600))
    with monkeypatch.context() as patch:
        patch.delattr(fitting, "make_plan")
        assert_same(bd.fit(PUMPS, checkpoint=path, draws=600), whole)
    assert_same_run(bd.fit(PUMPS, checkpoint=path, draws=700), bd.fit(PUMPS, seed=0, draws=700))


@bd.model
def ridge():
    """Its first plan crawls, so that warm-up races another."""
    a, b = bd.sample("a", dist.Normal(0, 10)), bd.sample("b", dist.Gamma(2, 0.2))
    bd.observe("y", dist.Normal(a + b, 0.02), 1.0)


RACED = ridge()


@pytest.fixture
def sweeps(monkeypatch):
    """Of every block."""
    counts, advance = [], chains.Threads.advance
    monkeypatch.setattr(chains.Threads, "advance", lambda self, asked: counts.append(asked[2]) or advance(self, asked))
    return counts


@pytest.mark.slow
@pytest.mark.shortcuts
@pytest.mark.parametrize(
    "model, call", [(PUMPS, {"warmup": 1500}), (PUMPS, {"chains": 64}), (RACED, {})], ids=["long", "many", "raced"]
)
def test_a_broken_warmup_goes_on_and_repeats_no_sweep(path, model, call, sweeps):
    whole = bd.fit(model, seed=0, **call)
    in_all = sum(sweeps)
    assert len(whole.state.costs) == 1 + (model is RACED)
    sweeps.clear()
    for _ in range(4):
        with pytest.raises(Crash):
            broken(path, Crash, (in_all - whole.state.sweeps) // 7, model, "warm-up", seed=0, **call)
        assert bd.load(path).interrupted
    assert_same_run(bd.fit(model, checkpoint=path, **call), whole)
    assert sum(sweeps) == in_all


@pytest.mark.slow
@pytest.mark.shortcuts
def test_a_warmup_that_max_time_cuts_short_goes_on_too(path, sweeps, monkeypatch):
    call = {"seed": 0, "warmup": 2000, "draws": 50}
    with monkeypatch.context() as patch:
        patch.setattr(fitting.Stopwatch, "elapsed", property(lambda _: sum(sweeps)))
        cut = bd.fit(PUMPS, checkpoint=path, max_time=1000, **call)
    assert cut.state.position == 0
    sweeps.clear()
    finished = bd.fit(PUMPS, checkpoint=path, **call)
    assert sum(sweeps) <= 1550
    assert_same_run(finished, bd.fit(PUMPS, **call))
    with monkeypatch.context() as patch:
        patch.setattr(fitting.Stopwatch, "elapsed", property(lambda _: sum(sweeps)))
        sweeps.clear()
        cut = bd.fit(PUMPS, checkpoint=path.with_stem("other"), max_time=1000, seed=0, warmup=2000)
    assert_same_run(bd.fit(PUMPS, resume=cut), bd.fit(PUMPS, seed=0, warmup=2000))


@pytest.mark.slow
def test_the_warmup_of_another_version_starts_again(path, monkeypatch):
    with pytest.raises(Crash):
        broken(path, Crash, 50, stage="warm-up", seed=0)
    monkeypatch.setattr("bayesdsl.sampling.journal.SOURCE_DIGEST", b"later")
    monkeypatch.setattr("bayesdsl.sampling.warmup._FIRST_WINDOWS", ((0.3, True), (0.3, False)))
    assert_same_run(bd.fit(PUMPS, checkpoint=path), bd.fit(PUMPS, seed=0))


@pytest.mark.slow
def test_a_checkpoint_with_no_draws_yet_opens_and_goes_on(path, monkeypatch):
    call = {"seed": 0, "draws": 5, "thin": 10, "warmup": 20}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(chains, "_SECONDS_A_BLOCK", 1e-9)
        broken(path, KeyboardInterrupt, 1, **call)
    assert "0 draws" in repr(bd.load(path))
    assert bd.load(path)._repr_html_() is None
    with pytest.raises(bd.ModelError, match="no draws yet"):
        bd.load(path).summary()
    assert_same_run(bd.fit(PUMPS, checkpoint=path, **call), bd.fit(PUMPS, **call))


@pytest.mark.slow
def test_a_resumed_run_can_have_a_checkpoint(path):
    first = bd.fit(PUMPS, seed=0, draws=100, thin=2)
    with pytest.raises(Crash):
        broken(path, Crash, 1, resume=first, draws=400)
    assert_same_run(bd.fit(PUMPS, resume=first, draws=400, checkpoint=path), bd.fit(PUMPS, seed=0, draws=500, thin=2))


def test_the_checkpoint_of_another_run_is_refused_and_left_alone(path):
    call = {"seed": 0, "draws": 50, "thin": 2, "checkpoint": path}
    bd.fit(PUMPS, **call)
    before = path.read_bytes()
    changes = [{"seed": 1}, {"thin": 1}, {"chains": 2}, {"keep": "beta"}, {"warmup": 9}, {"init": {"beta": 1}}]
    for change in [*changes, {"draws": 49}, {"kernels": {"beta": bd.kernels.Slice()}}]:
        with pytest.raises(bd.ModelError, match=f"{next(iter(change))}= "):
            bd.fit(PUMPS, **call | change)
    with pytest.raises(bd.ModelError, match="failures changed"):
        bd.fit(pumps(HOURS, FAILURES[::-1]), **call)
    assert path.read_bytes() == before


def test_other_files_and_unwritable_places_are_refused_before_the_run(path, monkeypatch):
    bd.fit(PUMPS, seed=0, draws=5).save(path)
    monkeypatch.delattr(fitting, "make_plan")
    saved = path.read_bytes()
    for content, words in ((saved, "not a checkpoint"), (saved[:-9], "truncated"), (b"notes", "not a"), (b"", "not a")):
        path.write_bytes(content)
        with pytest.raises(bd.ModelError, match=words):
            bd.fit(PUMPS, seed=0, draws=5, checkpoint=path)
        assert path.read_bytes() == content
    for place in (path.parent, path.parent / "absent" / "run.nc", path / "run.nc"):
        with pytest.raises(bd.ModelError, match="cannot be written"):
            bd.fit(PUMPS, checkpoint=place)


def test_a_full_disk_does_not_cost_the_draws(path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.warns(UserWarning, match="checkpoint is out of date"):
        assert bd.fit(PUMPS, seed=0, draws=50, checkpoint=path)["alpha"].shape == (4, 50)


def test_slow_saves_come_less_often(path, monkeypatch):
    clock, saves = [0.0], []

    def save(self, _):
        saves.append(clock[0])
        clock[0] += 3

    monkeypatch.setattr(checkpoints.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(checkpoints.Checkpoint, "save", save)
    file = checkpoints.Checkpoint(path, checkpoints.Machines())
    for _ in range(600):
        clock[0] += 1
        file.save_if_due(lambda: None)
    assert 0.04 < 3 * len(saves) / clock[0] <= 0.05


@pytest.mark.slow
def test_of_two_machines_the_first_writes_and_both_go_on(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    folders = [tmp_path / str(index) for index in range(2)]
    processes = [started("together", folder, address, index) for index, folder in enumerate(folders)]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    first, second = (json.loads((folder / "report.json").read_text()) for folder in folders)
    assert first == second
    assert "cannot be written" in first["refusal"]
    assert [(folder / "run.nc").exists() for folder in folders] == [True, False]
    alone = bd.fit(PUMPS, seed=first["seed"], chains=3, draws=70)
    np.testing.assert_allclose(first["alpha"], alone["alpha"][:, :60], rtol=1e-6)
    np.testing.assert_allclose(bd.fit(PUMPS, draws=70, checkpoint=folders[0] / "run.nc")["alpha"], alone["alpha"], 1e-6)
