"""Make the data folder of the BUGS examples from `classic-bugs`, which comes with JAGS's examples and with NIMBLE."""

import argparse
import inspect
import json
import subprocess
import zipfile
from pathlib import Path

import numpy as np

from benchmarks.outside.cases import SUITES
from benchmarks.speed.jobs import Data

_AS_JSON = """
data <- new.env()
sys.source(commandArgs(TRUE), data)
cat(jsonlite::toJSON(as.list(data), digits = NA, na = "null", auto_unbox = TRUE))
"""
_COUNTED_FROM_ONE = {"asia": ["asia", "dyspnoea"], "bones": ["grade"], "ice": ["age", "year"], "mice": ["group"]}


def _read(file: Path) -> Data:
    text = subprocess.run(["Rscript", "-e", _AS_JSON, file], check=True, capture_output=True, text=True).stdout
    return {name.replace(".", "_"): np.array(value, float) for name, value in json.loads(text).items()}


def _as_arguments(name: str, data: Data) -> Data:
    """Labels count from 0, and tables of response patterns are written out with a row for each person."""
    data |= {key: data[key] - 1 for key in _COUNTED_FROM_ONE.get(name, [])}
    if name == "lsat":
        data["r"] = np.repeat(data["response"], np.diff(data["culm"], prepend=0).astype(int), axis=0)
    if name == "inhaler":
        counts = np.diff(data["Ncum"].ravel(), prepend=0).astype(int)
        data["response"] = np.repeat(np.repeat(data["pattern"] - 1, 2, axis=0), counts, axis=0)
        data["group"] = np.repeat(np.arange(len(counts)) % 2, counts)
    return data


def _plain(array: np.ndarray) -> object:
    """Whole numbers as integers, and a gap as null."""
    if np.isnan(array).any():
        return np.where(np.isnan(array), None, array).tolist()
    return (array.astype(int) if (array % 1 == 0).all() else array).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.outside.bugs_data", description=__doc__)
    parser.add_argument("classic_bugs", type=Path, help="the folder that holds vol1/ and vol2/")
    parser.add_argument("folder", type=Path, help="gets data/NAME.json.zip")
    options = parser.parse_args()
    (options.folder / "data").mkdir(parents=True, exist_ok=True)
    for case in SUITES["bugs"]:
        files = list(options.classic_bugs.glob(f"vol[12]/{case.name}/{case.name}-data.R"))
        if not files:
            parser.error(f"{options.classic_bugs} has no {case.name}-data.R under vol1/ or vol2/")
        data = _as_arguments(case.name, _read(files[0]))
        arguments = {key: _plain(data[key]) for key in inspect.signature(case.function).parameters}
        with zipfile.ZipFile(options.folder / "data" / f"{case.name}.json.zip", "w") as archive:
            archive.writestr(f"{case.name}.json", json.dumps(arguments))


if __name__ == "__main__":
    main()
