"""Text in data: which spellings are one label, whether its order means anything, and where it stands among numbers."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

_OUTER_SPACE = re.compile(r"^[\s\u200b\ufeff]+|[\s\u200b\ufeff]+$")
_NUMBER = re.compile(r"\d+")
_LARGEST_UNIT_FIRST = re.compile(r"\D*(\d{4}|\d\d:)")


def clean(label: Any) -> Any:
    """Text without outer spaces, and in one Unicode form. Anything else as it is."""
    return unicodedata.normalize("NFC", _OUTER_SPACE.sub("", label)) if isinstance(label, str) else label


def cleaned(labels: pd.Index) -> pd.Index:
    if labels.inferred_type != "string":
        return labels
    codes, distinct = pd.factorize(labels, use_na_sentinel=False)
    return pd.Index(np.array([clean(label) for label in distinct], object)[codes], object, name=labels.name)


def case_variants(labels: Iterable[Any], others: Iterable[Any]) -> tuple[str, str] | None:
    """A label and one of the others that differ only in case."""
    spellings: dict[str, list[str]] = {}
    for other in others:
        if isinstance(other, str):
            spellings.setdefault(other.casefold(), []).append(other)
    pairs = ((one, other) for one in labels if isinstance(one, str) for other in spellings.get(one.casefold(), ()))
    return next((pair for pair in pairs if pair[0] != pair[1]), None)


def sorts_by_meaning(labels: Iterable[str]) -> bool:
    """Whether the alphabet puts these in the only order that they can have, as it does for `2024-03` or `week 07`."""
    texts = sorted(set(labels))
    if all(len(text) == 1 for text in texts) and len({(text.isupper(), text.islower()) for text in texts}) == 1:
        return True
    if len({_NUMBER.sub("0", text) for text in texts}) > 1:
        return False
    numbers = [[*map(int, _NUMBER.findall(text))] for text in texts]
    if all(map(_LARGEST_UNIT_FIRST.match, texts)):
        return numbers == sorted(numbers)
    return all(a <= b for pair in itertools.pairwise(numbers) for a, b in zip(*pair, strict=True))


def argument_in_words(name: str) -> str:
    """In quotes, unless it is a part such as `frame['x']`, which has its own."""
    return name if "[" in name else repr(name)


def text_among_numbers(columns: Mapping[str, Any]) -> str:
    """A sentence for each column that would be numbers but for its text; empty if there is none."""
    sentences = []
    for name, column in columns.items():
        is_flat_list = isinstance(column, list | tuple) and all(cell is None or np.isscalar(cell) for cell in column)
        if not is_flat_list and not (isinstance(column, np.ndarray) and column.dtype.kind in "OU"):
            continue
        cells = np.array(column, object)
        flat, shown = pd.Series(cells.ravel(), dtype=object), argument_in_words(name)
        is_text = flat.map(lambda cell: isinstance(cell, str)).to_numpy(bool)
        is_scalar = flat.map(np.isscalar).to_numpy(bool)
        is_number = pd.to_numeric(flat.where(is_scalar), errors="coerce").notna().to_numpy()
        if (odd := np.flatnonzero(is_text & ~is_number)).size and is_number.any():
            place = odd[0] if cells.ndim < 2 else tuple(map(int, np.unravel_index(odd[0], cells.shape)))
            more = f" and text in {odd.size - 1:,} more" if odd.size > 1 else ""
            sentences.append(
                f" {shown} has {flat[odd[0]]!r} in {'row' if cells.ndim < 2 else 'cell'} {place}{more}, among numbers: "
                "fix that, or make it NaN with pd.to_numeric(..., errors='coerce')."
            )
        elif is_text.any() and not odd.size:
            sentences.append(f" {shown} has numbers stored as text: convert them with pd.to_numeric.")
    return "".join(sentences)
