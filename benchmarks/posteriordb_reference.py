"""Summarise posteriordb's reference draws in the `reference.json` that `benchmarks.posteriordb` reads.

    python -m benchmarks.posteriordb_reference DRAWS FOLDER [NAME ...]

DRAWS is `posterior_database/reference_posteriors/draws/draws` in a clone of github.com/stan-dev/posteriordb. The file
is written to FOLDER, and benchmarks/README.md gives its format.
"""

import argparse
import json
import re
import zipfile
from pathlib import Path

import numpy as np

from bayesdsl.results.diagnostics import mcse_mean
from benchmarks.posteriordb import POSTERIORS

RESAMPLES = 2000
FULL_NAMES = {
    "eight_schools": "eight_schools-eight_schools_noncentered",
    "garch11": "garch-garch11",
    **{name: f"{name}-{name}" for name in ("diamonds", "arK", "gp_pois_regr", "low_dim_gauss_mix", "hmm_example")},
}


def read_draws(folder, name):
    """By our name for each parameter, its draws as (chain, draw)."""
    file = f"{FULL_NAMES.get(name, name)}.json"
    with zipfile.ZipFile(Path(folder, f"{file}.zip")) as archive:
        chains = json.loads(archive.read(file))
    return {our_name(parameter): np.array([chain[parameter] for chain in chains]) for parameter in chains[0]}


def our_name(parameter):
    """Stan counts from 1, and its hidden Markov model has a vector for each row of the table P."""
    parameter = re.sub(r"^theta(\d)\[", r"P[\1,", parameter)
    return re.sub(r"\d+(?=[,\]])", lambda index: str(int(index[0]) - 1), parameter)


def spread_and_tails(draws):
    """Along the last axis."""
    low, high = np.quantile(draws, [0.05, 0.95], axis=-1)
    return {"sd": draws.std(axis=-1, ddof=1), "q05": low, "q95": high}


def figures(draws):
    """The standard errors for 1,000 independent draws come from the bootstrap."""
    resamples = np.random.default_rng(0).choice(draws.ravel(), (RESAMPLES, 1000))
    errors = {figure: values.std() for figure, values in spread_and_tails(resamples).items()}
    return {"mean": draws.mean(), **spread_and_tails(draws.ravel()), "mcse": float(mcse_mean(draws)), "se_1000": errors}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("draws")
    parser.add_argument("folder")
    parser.add_argument("names", nargs="*", default=list(POSTERIORS))
    options = parser.parse_args(arguments)
    reference = {
        name: {parameter: figures(draws) for parameter, draws in read_draws(options.draws, name).items()}
        for name in options.names
    }
    Path(options.folder, "reference.json").write_text(json.dumps(reference, indent=1))


if __name__ == "__main__":
    main()
