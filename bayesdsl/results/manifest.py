"""Plain data as bytes: one line of JSON, and then the arrays that it points to.

It keeps any text and any label exactly, which the names and attributes of netCDF do not.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray


def little_endian(array: HostArray) -> HostArray:
    return np.asarray(array, array.dtype.newbyteorder("<"), order="C")


def packed(content: Any) -> bytes:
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
        array = little_endian(item)
        described = {"dtype": array.dtype.str, "shape": array.shape}
        if array.dtype == object:
            return described | {"items": plain(array.ravel().tolist())}
        offset = len(arrays)
        arrays.extend(array.tobytes())
        return described | {"offset": offset}

    return json.dumps(plain(content), separators=(",", ":")).encode() + b"\n" + arrays


def unpacked(data: bytes) -> Any:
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
