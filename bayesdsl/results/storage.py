"""Fits in netCDF files. docs/saving.md describes the format, of which every version must stay readable."""

import io
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import h5netcdf  # type: ignore[import-untyped]
import h5py  # type: ignore[import-untyped]
import numpy as np
import xarray as xr

from bayesdsl.errors import ModelError
from bayesdsl.results.files import PathName, as_path, replacing
from bayesdsl.results.fit import Draws, Fit
from bayesdsl.results.manifest import packed, unpacked
from bayesdsl.results.netcdf import read_group, write_group
from bayesdsl.results.records import Identity, SamplerState
from bayesdsl.results.steps import StepReport

FORMAT_VERSION = 1

_VERSION, _CHECKSUM, _MANIFEST = "bayesdsl_format_version", "bayesdsl_crc32", "bayesdsl/manifest"
_PLAIN_FIELDS = ("fingerprint", "problems", "warmup", "interrupted", "device", "arguments", "timings")


def save(draws: Draws, path: PathName, *, is_checkpoint: bool = False) -> None:
    groups: dict[str, xr.Dataset | None] = {"draws": draws.dataset}
    if isinstance(draws, Fit):
        groups = {"posterior": draws.dataset, "observed_data": draws.observed, "log_likelihood": draws.log_likelihood}
    path, image = as_path(path), io.BytesIO()  # HDF5 can abort the process if its own writing fails, as on a full disk
    with h5netcdf.File(image, "w") as root:
        described = {
            name: write_group(root.create_group(name), each) for name, each in groups.items() if each is not None
        }
        manifest = packed(
            {
                "is_checkpoint": is_checkpoint,
                "seed": hex(draws.seed),
                "groups": described,
                "fit": _fields(draws) if isinstance(draws, Fit) else None,
            }
        )
        root.create_variable(f"/{_MANIFEST}", ("byte",), data=np.frombuffer(manifest, np.uint8))
        root.attrs.update({_VERSION: FORMAT_VERSION, _CHECKSUM: zlib.crc32(manifest)})
    with replacing(path) as file:
        file.write(image.getbuffer())


def load(path: PathName) -> Any:
    """The `Fit`, or the simulated draws, that `save` or `checkpoint=` wrote. It is all read into memory."""
    path = as_path(path)
    with opened(path) as file:
        return read(file, path)[0]


def opened(path: Path) -> BinaryIO:
    try:
        if path.exists() and not path.is_file():
            raise OSError("it is a folder or a device, not a file")
        return open(path, "rb")
    except OSError as error:
        raise ModelError(f"'{path}' cannot be read: {error.strerror or error}. Check the path.") from error


def read(file: BinaryIO, path: Path) -> tuple[Draws, bool]:
    """What the file holds, and whether it is a checkpoint."""
    foreign = ModelError(f"'{path}' is not a fit that bayesdsl saved. Name a file from fit.save or checkpoint=.")
    signature = b"\x89HDF\r\n\x1a\n"
    if not signature.startswith(file.read(len(signature))):
        raise foreign
    try:
        with h5py.File(file, "r") as root:
            if _VERSION not in root.attrs:
                raise foreign
            if (version := np.asarray(root.attrs[_VERSION]).item()) > FORMAT_VERSION:
                raise ModelError(
                    f"'{path}' has format version {version}, from a newer bayesdsl; this one reads up to version "
                    f"{FORMAT_VERSION}. Upgrade bayesdsl."
                )
            return _contents(root)
    except ModelError:
        raise
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise ModelError(f"'{path}' is truncated or damaged ({error}). Copy it again, or fit again.") from error


def _contents(root: h5py.File) -> tuple[Draws, bool]:
    data = root[_MANIFEST][...].tobytes()
    if zlib.crc32(data) != np.asarray(root.attrs[_CHECKSUM]).item():
        raise ValueError("its manifest is not the one that was saved")
    manifest = unpacked(data)
    groups = {name: read_group(root[name], each) for name, each in manifest["groups"].items()}
    seed, fields = int(manifest["seed"], 16), manifest["fit"]
    if fields is None:
        return Draws(groups["draws"], seed), False
    fit = Fit(
        groups["posterior"],
        seed,
        groups["observed_data"],
        log_likelihood=groups.get("log_likelihood"),
        steps=tuple(StepReport(**step | {"sites": tuple(step["sites"])}) for step in fields["steps"]),
        run_problems=tuple(fields["run_problems"]),
        identity=fields["identity"] and Identity(**fields["identity"]),
        state=fields["state"] and SamplerState(**fields["state"]),
        **{name: fields[name] for name in _PLAIN_FIELDS},
    )
    return fit, manifest["is_checkpoint"]


def _fields(fit: Fit) -> dict[str, Any]:
    return {name: getattr(fit, name) for name in _PLAIN_FIELDS} | {
        "steps": [vars(step) for step in fit.steps],
        "run_problems": fit.run_problems,
        "identity": fit.identity and vars(fit.identity),
        "state": fit.state and vars(fit.state),
    }
