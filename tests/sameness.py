"""Exact equality of fits, field by field, with types and order."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import xarray as xr

import bayesdsl as bd


def assert_same(found, wanted):
    if dataclasses.is_dataclass(wanted):
        assert type(found) is type(wanted)
        assert_same(vars(found), vars(wanted))
    elif isinstance(wanted, xr.Dataset):
        xr.testing.assert_identical(found, wanted)
        assert list(found.data_vars) == list(wanted.data_vars)
        assert all(found.variables[name].dtype == each.dtype for name, each in wanted.variables.items())
    elif isinstance(wanted, Mapping):
        assert list(found) == list(wanted)
        for key in wanted:
            assert_same(found[key], wanted[key])
    elif isinstance(wanted, np.ndarray):
        np.testing.assert_array_equal(found, wanted, strict=True)
    elif isinstance(wanted, list | tuple):
        assert (type(found), len(found)) == (type(wanted), len(wanted))
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    elif isinstance(wanted, bd.Problem):
        assert (found.kind, found.message, found.sites) == (wanted.kind, wanted.message, wanted.sites)
    else:
        assert found == wanted


def assert_same_run(found, wanted):
    """The two differ in nothing but their timings."""
    for field in ("dataset", "seed", "warmup", "steps", "problems", "interrupted"):
        assert_same(getattr(found, field), getattr(wanted, field))
    for field in ("values", "tuning", "position", "plan"):
        assert_same(getattr(found.state, field), getattr(wanted.state, field))
