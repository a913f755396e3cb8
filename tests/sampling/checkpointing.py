"""What the processes of `test_checkpoint.py` run."""

import json
import os
import sys
import time
import warnings
from pathlib import Path

import jax
from devices.small_models import pumps

import bayesdsl as bd
from bayesdsl.sampling import call


def alone(path):
    """It waits to be killed in the midst of its second save."""

    def half_written(descriptor):
        if os.path.exists(path) and os.path.isfile(descriptor):
            os.truncate(descriptor, 5000)
            print("saving", flush=True)
            time.sleep(300)

    call.SECONDS_APART, os.fsync = 0, half_written
    bd.fit(pumps(), draws=10**6, thin=3, warmup=200, checkpoint=path)


def together(folder, address, index):
    """Each machine has a folder of its own, as if they shared no disk."""
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
    (folder := Path(folder)).mkdir()
    bd.fit(pumps(), chains=3, draws=30, checkpoint=folder / "run.nc")
    fit = bd.fit(pumps(), draws=60, checkpoint=folder / "run.nc")
    report = {"alpha": fit["alpha"].values.tolist(), "seed": fit.seed}
    try:
        bd.fit(pumps(), checkpoint=folder / "absent" / "run.nc")
    except bd.ModelError as error:
        report["refusal"] = str(error)
    (folder / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    warnings.simplefilter("ignore", bd.FitWarning)
    {"alone": alone, "together": together}[sys.argv[1]](*sys.argv[2:])
