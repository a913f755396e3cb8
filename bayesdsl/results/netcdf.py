"""A dataset as a netCDF group that any reader can open, and a description from which it comes back exactly."""

import re
import zlib
from collections.abc import Hashable, Iterable
from typing import Any

import h5py  # type: ignore[import-untyped]
import numpy as np
import xarray as xr

from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.manifest import little_endian

_NOT_IN_A_NAME = re.compile(r"^\W|(?<=_)n(?=c4_non_coord_)|[/\x00-\x1f\x7f\ud800-\udfff]|\s$")
_NOT_IN_A_LABEL = re.compile(r"[\x00\ud800-\udfff]")
_LONGEST_NAME = 240  # bytes
_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


def write_group(group: Any, dataset: xr.Dataset) -> dict[str, Any]:
    """Fill a group of h5netcdf, and give its description."""
    names = _legal_names([*dataset.dims, *dataset.data_vars])
    group.dimensions = {names[dim]: length for dim, length in dataset.sizes.items()}
    for name in [*(dim for dim in dataset.dims if dim in dataset.coords), *dataset.data_vars]:
        array, attributes = _encoded(dataset.variables[name].to_numpy())
        dims = tuple(names[dim] for dim in dataset.variables[name].dims)
        variable = group.create_variable(names[name], dims, array.dtype, data=array if array.size else None)
        variable.attrs.update(attributes)
    variables = {
        name: {
            "stored_as": names[name],
            "dims": each.dims,
            "dtype": each.dtype.newbyteorder("<").str,
            "crc32": _checksum(each.to_numpy()),
            "attrs": each.attrs,
        }
        for name, each in dataset.data_vars.variables.items()
    }
    coords = {name: {"dims": each.dims, "labels": each.to_numpy()} for name, each in dataset.coords.variables.items()}
    return {"variables": variables, "coords": coords, "attrs": dataset.attrs}


def read_group(group: h5py.Group, description: dict[str, Any]) -> xr.Dataset:
    """Only plain numbers are read from it, since HDF5 may hang on damaged text."""
    variables = {}
    for name, each in description["variables"].items():
        array = np.asarray(group[each["stored_as"]][...], each["dtype"])
        if _checksum(array) != each["crc32"]:
            raise ValueError(f"the numbers of {name!r} are not those that were saved")
        variables[name] = (each["dims"], array, each["attrs"])
    coords = {name: (each["dims"], each["labels"]) for name, each in description["coords"].items()}
    return xr.Dataset(variables, attrs=description["attrs"]).assign_coords(coords)


def _checksum(array: HostArray) -> int:
    return zlib.crc32(little_endian(array).reshape(-1).view(np.uint8).data)


def _legal_names(names: Iterable[Hashable]) -> dict[Hashable, str]:
    """A name that netCDF allows stays as it is. Any other gets underscores, and a number if it is then taken."""
    mended = {
        name: _NOT_IN_A_NAME.sub("_", str(name)).encode()[:_LONGEST_NAME].decode(errors="ignore") or "_"
        for name in names
    }
    legal: dict[Hashable, str] = {name: own for name, own in mended.items() if own == name}
    taken = set(legal.values())
    for name, stem in mended.items():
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
