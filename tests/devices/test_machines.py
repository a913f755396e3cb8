"""Real processes that share a fit through `jax.distributed`, on this machine's loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from checks import assert_mean
from devices.small_models import PUMP_MEANS, pumps

import bayesdsl as bd

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("machines")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(map(str, (TESTS, TESTS.parent)))}
    paths = [folder / f"{index}.json" for index in range(2)]
    processes = [
        subprocess.Popen([sys.executable, "-m", "devices.one_machine", address, str(index), path], env=environment)
        for index, path in enumerate(paths)
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads(path.read_text()) for path in paths]


@pytest.mark.slow
def test_all_processes_get_one_right_posterior_from_a_fresh_seed(reports):
    first, second = (report["default"] for report in reports)
    assert first == second
    assert (first["device"], first["problems"]) == ("cpu (2 machines)", [])
    assert len({chain[-1] for chain in first["alpha"]}) == 8
    for name, mean in PUMP_MEANS.items():
        assert_mean(first[name], mean)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "device", "call"),
    [
        ("odd", "cpu (2 machines)", {"chains": 3, "draws": 500}),
        ("sharded", "cpu (4 devices, 2 machines)", {"chains": 131, "draws": 20}),
    ],
)
def test_the_draws_are_those_of_one_machine(reports, name, device, call):
    alone = bd.fit(pumps(), seed=1, device="cpu", **call)
    for report in reports:
        assert report[name]["device"] == device
        np.testing.assert_allclose(report[name]["alpha"], alone["alpha"], rtol=1e-6)


def test_all_stop_at_max_time_together(reports):
    assert reports[0]["timed"] == reports[1]["timed"]
    assert "max_time" in reports[0]["timed"]["problems"][0]


def test_different_data_are_refused_everywhere_and_may_be_fitted_apart(reports):
    assert all("differ in the model or its data" in report["refusal"] for report in reports)
    assert [report["own"]["device"] for report in reports] == ["cpu (2 devices)"] * 2
    assert reports[0]["own"]["alpha"] != reports[1]["own"]["alpha"]
