"""Fits in netCDF files. docs/file-format.md describes the format, of which every version must stay readable.

Each dataset is a group that any reader can open. Beside them is a manifest, one line of JSON and then the arrays that
it points to. It keeps any text and any label exactly, which the names and attributes of netCDF do not.
"""

import json
import math
import re
import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import h5netcdf  # type: ignore[import-untyped]
import h5py  # type: ignore[import-untyped]
import numpy as np
import xarray as xr

from bayesdsl.errors import ModelError, Problem
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.batching import batch_size, batches
from bayesdsl.numerics.interrupts import unbroken
from bayesdsl.results.angles import ORIGIN, origin_of
from bayesdsl.results.compact import Compact, as_held, for_xarray
from bayesdsl.results.files import PathName, Unfailing, as_path, replacing
from bayesdsl.results.fit import Draws, Fit
from bayesdsl.results.migration import from_version_1
from bayesdsl.results.records import Identity, SamplerState, StepReport

_NOT_IN_A_NAME = re.compile(r"^\W|(?<=_)n(?=c4_non_coord_)|[/\x00-\x1f\x7f\ud800-\udfff]|\s$")
_NOT_IN_A_LABEL = re.compile(r"[\x00\ud800-\udfff]")
_LONGEST_NAME = 240  # bytes
_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}

FORMAT_VERSION = 3
"""It only adds compact draws to version 2, which a file without them still has."""
LARGEST_WIDENED = 2**27
"""In bytes. Compact draws up to this size are written in full, as other readers expect them."""

_VERSION, _CHECKSUM, _MANIFEST = "bayesdsl_format_version", "bayesdsl_crc32", "bayesdsl/manifest"
_PLAIN_FIELDS = ("fingerprint", "warmup", "interrupted", "device", "arguments", "timings")


def load(path: PathName) -> Any:
    """Read a fit, or simulated draws, from a file.

    All of it is read into memory, and no code in it is run. A file from any earlier release opens.

    Args:
        path: A file that `.save` or `checkpoint=` wrote.

    Returns:
        The `Fit` or the `Draws` that were saved.

    Example:
        >>> @bd.model
        ... def coin(heads, tosses):
        ...     p = bd.sample("p", dist.Beta(1, 1))
        ...     bd.observe("heads", dist.Binomial(tosses, p), heads)
        >>> bd.fit(coin(7, 10), draws=500).save("coin.nc")
        >>> bd.load("coin.nc")["p"].shape
        (4, 500)
    """
    path = as_path(path)
    with opened(path) as file:
        return read(file, path)[0]


def save(draws: Draws, path: PathName, *, is_checkpoint: bool = False) -> None:
    groups: dict[str, xr.Dataset | None] = {"draws": draws.dataset}
    if isinstance(draws, Fit):
        groups = {
            "posterior": draws.dataset,
            "observed_data": draws.observed,
            "log_likelihood": draws.log_likelihood,
            "log_prior": draws.log_prior,
        }
    with replacing(as_path(path)) as file, unbroken(), Unfailing(file) as safe, h5netcdf.File(safe, "w") as root:
        described = {
            name: _write_group(root.create_group(name), each) for name, each in groups.items() if each is not None
        }
        manifest = _packed(
            {
                "is_checkpoint": is_checkpoint,
                "seed": hex(draws.seed),
                "groups": described,
                "fit": _fields(draws) if isinstance(draws, Fit) else None,
            }
        )
        root.create_variable(f"/{_MANIFEST}", ("byte",), data=np.frombuffer(manifest, np.uint8))
        is_compact = any("held" in each for group in described.values() for each in group["variables"].values())
        has_journal = isinstance(draws, Fit) and draws.state is not None and draws.state.journal
        root.attrs.update(
            {_VERSION: FORMAT_VERSION if is_compact or has_journal else 2, _CHECKSUM: zlib.crc32(manifest)}
        )


def opened(path: Path) -> BinaryIO:
    try:
        if path.exists() and not path.is_file():
            raise OSError("it is a folder or a device, not a file")
        return open(path, "rb")
    except OSError as error:
        raise ModelError(f"'{path}' cannot be read: {error.strerror or error}. Check the path.") from error


def read(file: BinaryIO, path: Path) -> tuple[Draws, bool]:
    """What the file holds, and whether it is a checkpoint."""
    foreign = ModelError(
        f"'{path}' is not a fit that bayesdsl saved. bd.load reads the files that fit.save and checkpoint= write."
    )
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
            return _contents(root, version)
    except ModelError:
        raise
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise ModelError(f"'{path}' is truncated or damaged ({error}). Copy it again, or fit again.") from error


def _contents(root: h5py.File, version: int) -> tuple[Draws, bool]:
    data = root[_MANIFEST][...].tobytes()
    if zlib.crc32(data) != np.asarray(root.attrs[_CHECKSUM]).item():
        raise ValueError("its manifest is not the one that was saved")
    manifest = _unpacked(data)
    groups = {name: _read_group(root[name], each) for name, each in manifest["groups"].items()}
    seed, fields = int(manifest["seed"], 16), manifest["fit"]
    if fields is None:
        return Draws(groups["draws"], seed), False
    if version == 1:
        fields = from_version_1(fields, manifest["groups"]["posterior"]["variables"])
    fit = Fit(
        groups["posterior"],
        seed,
        groups["observed_data"],
        log_likelihood=groups.get("log_likelihood"),
        log_prior=groups.get("log_prior"),
        steps=tuple(StepReport(**step | {"sites": tuple(step["sites"])}) for step in fields["steps"]),
        problems=[Problem(**each) for each in fields["problems"]],
        run_problems=tuple(Problem(**each) for each in fields["run_problems"]),
        identity=fields["identity"] and Identity(**fields["identity"]),
        state=fields["state"] and SamplerState(**fields["state"]),
        **{name: fields[name] for name in _PLAIN_FIELDS},
    )
    return fit, manifest["is_checkpoint"]


def _fields(fit: Fit) -> dict[str, Any]:
    return {name: getattr(fit, name) for name in _PLAIN_FIELDS} | {
        "steps": [vars(step) for step in fit.steps],
        "problems": [*map(_problem_fields, fit.problems)],
        "run_problems": [*map(_problem_fields, fit.run_problems)],
        "identity": fit.identity and vars(fit.identity),
        "state": fit.state and {name: each for name, each in vars(fit.state).items() if name != "journal" or each},
    }


def _problem_fields(problem: str) -> dict[str, Any]:
    """The user may have added a note of their own to the list."""
    problem = problem if isinstance(problem, Problem) else Problem("other", problem)
    return {"kind": problem.kind, "message": problem.message, "sites": problem.sites}


def _little_endian(array: HostArray) -> HostArray:
    return np.asarray(array, array.dtype.newbyteorder("<"), order="C")


def _packed(content: Any) -> bytes:
    """Of None, numbers, text, arrays, and lists and mappings of these."""
    arrays = bytearray()

    def plain(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {"map": {key: plain(each) for key, each in item.items()}}
        if isinstance(item, list | tuple):
            return [plain(each) for each in item]
        if isinstance(item, np.generic):
            return plain(item.item())
        if item is None or isinstance(item, int | float | str):
            return item
        if not isinstance(item, np.ndarray):
            raise ModelError(f"A file cannot hold {item!r}. Convert it to text, a number or an array.")
        array = _little_endian(item)
        described = {"dtype": array.dtype.str, "shape": array.shape}
        if array.dtype == object:
            return described | {"items": plain(array.ravel().tolist())}
        offset = len(arrays)
        arrays.extend(array.tobytes())
        return described | {"offset": offset}

    return json.dumps(plain(content), separators=(",", ":")).encode() + b"\n" + arrays


def _unpacked(data: bytes) -> Any:
    line, _, arrays = data.partition(b"\n")

    def restored(item: Any) -> Any:
        if isinstance(item, list):
            return [restored(each) for each in item]
        if not isinstance(item, dict):
            return item
        if "map" in item:
            return {key: restored(each) for key, each in item["map"].items()}
        if "items" in item:
            return np.array(item["items"], object).reshape(item["shape"])
        count = int(np.prod(item["shape"]))
        return np.frombuffer(arrays, item["dtype"], count, item["offset"]).reshape(item["shape"]).copy()

    return restored(json.loads(line))


def _write_group(group: Any, dataset: xr.Dataset) -> dict[str, Any]:
    """Fill a group of h5netcdf, and give its description."""
    cell_dims = {name: f"{name} (cell)" for name in dataset.data_vars}
    names = _legal_names([*dataset.dims, *dataset.data_vars, *cell_dims.values()])
    group.dimensions = {names[dim]: length for dim, length in dataset.sizes.items()}

    def write(name: Hashable, dims: Iterable[Hashable], array: HostArray) -> None:
        array, attributes = _encoded(array)
        variable = group.create_variable(names[name], tuple(names[dim] for dim in dims), array.dtype)
        variable.attrs.update(attributes)
        for piece in _pieces(array):
            variable[piece] = array[piece]

    for dim in dataset.dims:
        if dim in dataset.coords:
            write(dim, [dim], dataset.variables[dim].to_numpy())
    variables = {}
    for name, each in dataset.data_vars.variables.items():
        draws, dims = as_held(each), each.dims
        if draws.is_plain or draws.nbytes <= LARGEST_WIDENED:
            draws = Compact(each.to_numpy(), each.dtype)
        elif draws.cells is not None:
            group.dimensions[names[cell_dims[name]]], dims = draws.held.shape[2], (*dims[:2], cell_dims[name])
        write(name, dims, draws.held)
        held = {"dtype": draws.held.dtype.newbyteorder("<").str, "cells": draws.cells, "fixed": draws.fixed}
        variables[name] = {
            "stored_as": names[name],
            "dims": each.dims,
            "dtype": each.dtype.newbyteorder("<").str,
            "crc32": _checksum(draws.held),
            "attrs": each.attrs,
        } | ({} if draws.is_plain else {"held": held})
        if (origin := origin_of(each)) is not None:
            variables[name][ORIGIN] = origin
    coords = {name: {"dims": each.dims, "labels": each.to_numpy()} for name, each in dataset.coords.variables.items()}
    return {"variables": variables, "coords": coords, "attrs": dataset.attrs}


def _read_group(group: h5py.Group, description: dict[str, Any]) -> xr.Dataset:
    """Only plain numbers are read from it, since HDF5 may hang on damaged text."""
    variables = {}
    for name, each in description["variables"].items():
        held = each.get("held", each)
        array = np.asarray(group[each["stored_as"]][...], held["dtype"])
        if _checksum(array) != each["crc32"]:
            raise ValueError(f"the numbers of {name!r} are not those that were saved")
        draws = Compact(array, np.dtype(each["dtype"]), held.get("cells"), held.get("fixed"))
        encoding = {ORIGIN: each[ORIGIN]} if ORIGIN in each else {}
        variables[name] = (each["dims"], for_xarray(draws), each["attrs"], encoding)
    coords = {name: (each["dims"], each["labels"]) for name, each in description["coords"].items()}
    return xr.Dataset(variables, attrs=description["attrs"]).assign_coords(coords)


def _checksum(array: HostArray) -> int:
    total = 0
    for piece in _pieces(array):
        total = zlib.crc32(_little_endian(array[piece]).reshape(-1).view(np.uint8).data, total)
    return total


def _pieces(array: HostArray) -> Iterator[Any]:
    """Indices that cover it in order. The draws of a run that goes on have gaps, and must not be copied whole."""
    if array.size and array.flags.c_contiguous:
        yield ...
    elif array.size:
        yield from batches(len(array), batch_size(math.prod(array.shape[1:]), len(array)))


def _legal_names(names: Iterable[Hashable]) -> dict[Hashable, str]:
    """A name that netCDF allows stays as it is. Any other gets underscores, and a number if it is then taken."""
    stems = {
        name: _NOT_IN_A_NAME.sub("_", str(name)).encode()[:_LONGEST_NAME].decode(errors="ignore") or "_"
        for name in names
    }
    legal: dict[Hashable, str] = {name: own for name, own in stems.items() if own == name}
    taken = set(legal.values())
    for name, stem in stems.items():
        own, number = stem, 1
        while name not in legal and own in taken:
            own = f"{stem}_{(number := number + 1)}"
        taken.add(legal.setdefault(name, own))
    return legal


def _encoded(array: HostArray) -> tuple[HostArray, dict[str, str]]:
    """In a type that netCDF has, with the attributes by which xarray restores it."""
    kind = array.dtype.kind
    if kind == "b":
        return array.view(np.int8), {"dtype": "bool"}
    if kind in "mM":
        units = _UNITS[np.datetime_data(array.dtype)[0]]
        dates = {"units": f"{units} since 1970-01-01", "calendar": "proleptic_gregorian"}
        return array.view(np.int64), dates if kind == "M" else {"units": units, "dtype": str(array.dtype)}
    if kind in "OUS":
        text = [_NOT_IN_A_LABEL.sub(lambda found: ascii(found[0])[1:-1], str(label)) for label in array.flat]
        return np.array(text, h5py.string_dtype()).reshape(array.shape), {}
    return array, {}
