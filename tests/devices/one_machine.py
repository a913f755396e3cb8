"""What each process of `test_machines.py` runs."""

import json
import sys
import warnings
from pathlib import Path

import jax
from devices.small_models import FAILURES, HOURS, pumps

import bayesdsl as bd


def described(fit):
    draws = {name: fit[name].values[:, :2000].tolist() for name in ("alpha", "beta")}
    return draws | {"device": fit.device, "problems": fit.problems, "seed": fit.seed}


def main(address, index, path):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
    warnings.simplefilter("ignore", bd.FitWarning)
    own_data = pumps(HOURS, [count + index for count in FAILURES])
    report = {
        "default": described(bd.fit(pumps())),
        "odd": described(bd.fit(pumps(), seed=1, chains=3, draws=500)),
        "sharded": described(bd.fit(pumps(), seed=1, chains=131, draws=20, device=jax.devices())),
        "timed": described(bd.fit(pumps(), seed=1, draws=10**6, thin=100, max_time=2)),
        "own": described(bd.fit(own_data, seed=1, device=jax.local_devices())),
    }
    try:
        bd.fit(own_data)
    except bd.ModelError as error:
        report["refusal"] = str(error)
    Path(path).write_text(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
