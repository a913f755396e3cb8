"""Fits in netCDF files."""


def load() -> None:
    raise NotImplementedError
