"""A site with some of its elements fixed at values or restricted to intervals.

The elements that stay unknown become ordinary sites with their conditional prior, so every method applies to them. The
user's name holds the whole array, as a deterministic quantity.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
from numpyro import handlers
from numpyro.primitives import _PYRO_STACK, Messenger

from bayesdsl.dist.conditioning import can_condition, conditional, marginal
from bayesdsl.dist.scoring import Elements, unwrap
from bayesdsl.dist.truncated import Truncated, at_cells
from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.language.running import Message, current_run, distribution_of
from bayesdsl.language.statements import Axis, Statements
from bayesdsl.numerics.arrays import Array, HostArray, Shape
from bayesdsl.results.elements import as_printed, find_element

_FIRST_CODE = 2**50  # far from any value that is fixed, and still exact as a float


@dataclass(frozen=True)
class Element:
    """One that is fixed at `value`; or, where that is NaN, restricted to lie from `low` to `high`."""

    text: str
    position: tuple[int, ...]
    value: float = np.nan
    low: float = -np.inf
    high: float = np.inf


@dataclass(frozen=True)
class ElementEdit:
    """An edit of a `Body`."""

    site: str
    dims: tuple[str, ...]
    elements: tuple[Element, ...]

    def __call__(self) -> Messenger:
        return _Splitter(self)

    def arrays(self, shape: Shape, axes: Mapping[str, Axis]) -> HostArray:
        """The value, low and high of every element. A label is looked up again, since a prediction reorders levels."""
        found = np.stack([np.full(shape, each) for each in (np.nan, -np.inf, np.inf)], axis=-1)
        for element in self.elements:
            at = element.position
            with contextlib.suppress(ModelError):
                at = find_element(element.text, {self.site: shape}, {self.site: self.labels(axes)})[1]
            value, low, high = found[at]
            is_fixed = not np.isnan(element.value)
            found[at] = element.value if is_fixed else value, max(low, element.low), min(high, element.high)
        found[~np.isnan(found[..., 0]), 1:] = -np.inf, np.inf
        return np.moveaxis(found, -1, 0)

    def labels(self, axes: Mapping[str, Axis]) -> list[pd.Index | None]:
        return [axes[dim].levels if dim in axes else None for dim in self.dims]


def as_split(statements: Statements, name: str, value: HostArray) -> dict[str, HostArray]:
    """The values of a split site's parts, from one for the whole. There are none unless each part is a selection."""
    if (whole := statements.deterministics.get(name)) is None or value.shape not in ((), whole.shape):
        return {}
    codes, start = {}, _FIRST_CODE
    for part in whole.reads:
        site = statements.sites[part]
        codes[part], start = start + np.arange(site.size).reshape(site.shape), start + site.size
    shown = evaluate_on_host([whole], codes)[0].ravel()
    cells = pd.Series(np.arange(whole.size), shown)[shown >= _FIRST_CODE]
    if not np.array_equal(np.sort(cells.index), np.arange(_FIRST_CODE, start)):
        return {}
    flat = np.broadcast_to(value, whole.shape).ravel()
    return {part: flat[cells.loc[each.ravel()]].reshape(each.shape) for part, each in codes.items()}


class _Splitter(Messenger):  # type: ignore[misc]
    def __init__(self, edit: ElementEdit) -> None:
        super().__init__()
        self._edit = edit

    def process_message(self, message: Message) -> None:
        if message["type"] != "sample" or message["name"] != self._edit.site:
            return
        run, whole = current_run(), distribution_of(message)
        assert run is not None
        elements, site = unwrap(whole), _Site(self._edit, whole.shape(), run.axes.defined)
        if not elements.base.event_dim:
            elements = Elements(site.truncated(elements.base), elements.shape, elements.mask)
            if not site.is_fixed.any():
                message["fn"] = _part(elements, None).to_event(whole.event_dim)
                message["kwargs"]["sample_shape"] = ()
                return
        with _outside(self), handlers.scale(scale=1.0 if message["scale"] is None else message["scale"]):
            value = site.of_vectors(elements) if elements.base.event_dim else site.of_scalars(elements)
        message.update(type="deterministic", value=value.reshape(whole.shape()))


@contextlib.contextmanager
def _outside(handler: Messenger) -> Iterator[None]:
    """The user's plates and scopes have had their effect on the site, and must not have it again on its parts."""
    inner = _PYRO_STACK[_PYRO_STACK.index(handler) :]
    del _PYRO_STACK[-len(inner) :]
    try:
        yield
    finally:
        _PYRO_STACK.extend(inner)


class _Site:
    """Declares the parts of a site, and joins them into its flattened value. Cells are flat positions."""

    def __init__(self, edit: ElementEdit, shape: Shape, axes: dict[str, Axis]) -> None:
        self._name, self._shape, self._axes, self._labels = edit.site, shape, axes, edit.labels(axes)
        self._values, self._low, self._high = edit.arrays(shape, axes).reshape(3, -1)
        self.is_fixed = ~np.isnan(self._values)
        self._is_restricted = np.isfinite(self._low) | np.isfinite(self._high)

    def truncated(self, law: Any) -> Any:
        ends = self._low.reshape(self._shape), self._high.reshape(self._shape)
        return Truncated(law, *ends) if self._is_restricted.any() else law

    def of_scalars(self, elements: Elements) -> Array:
        fixed, free = np.flatnonzero(self.is_fixed), np.flatnonzero(~self.is_fixed)
        parts = [(fixed, self._values[fixed].astype(int if elements.base.is_discrete else float))]
        return _joined(parts + ([(free, self._declared("free", _part(elements, free), free))] if len(free) else []))

    def of_vectors(self, elements: Elements) -> Array:
        if not can_condition(elements.base) or elements.mask is not None:
            raise ModelError(
                f"The {type(elements.base).__name__} prior of '{self._name}' ties its elements together, and has no "
                "closed form once one of them is fixed or restricted. Fix the whole site, or write the hypothesis as a "
                "model of its own."
            )
        cells = np.arange(self._values.size).reshape(-1, self._shape[-1])
        is_touched = (self.is_fixed | self._is_restricted)[cells].any(axis=1)
        parts = []
        if len(others := np.flatnonzero(~is_touched)):
            parts.append((cells[others].ravel(), self._declared("free", _part(elements, others), cells[others, 0])))
        # They are numbered in turn, and not by row, so that a model of fewer levels gives them the same names.
        for number, row in enumerate(np.flatnonzero(is_touched), 1):
            law = _part(elements, np.array([row])) if len(cells) > 1 else elements.base
            parts += self._of_one_vector(unwrap(law).base, cells[row], f" {number}" if elements.shape else "")
        return _joined(parts)

    def _of_one_vector(self, law: Any, cells: HostArray, suffix: str) -> list[tuple[HostArray, Array]]:
        """The prior is conditioned on the fixed elements, and then on a draw of the restricted one from its margin."""
        parts, shift, stretch = [], 0.0, 1.0
        if (is_given := self.is_fixed[cells]).any():
            parts.append((cells[is_given], self._values[cells[is_given]]))
            if is_given.all():
                return parts
            (law, shift, stretch), cells = conditional(law, is_given, parts[0][1]), cells[~is_given]
        if (is_given := self._is_restricted[cells]).any():
            if is_given.sum() > 1 or law is None:
                raise ModelError(
                    f"The prior of '{self._name}' ties its elements together, so only one free element of each vector "
                    "can be restricted. Write the hypothesis as a model of its own. For an order restriction, give "
                    f"'{self._name}' the prior dist.Ordered."
                )
            (cell,), place = cells[is_given], int(is_given.argmax())
            law_of_one = Truncated(
                marginal(law, place), *((end[cell] - shift) / stretch for end in (self._low, self._high))
            )
            drawn = self._declared(f"restricted{suffix}", law_of_one.expand((1,)), cells[is_given])
            parts.append((cells[is_given], shift + stretch * drawn))
            if is_given.all():
                return parts
            rest, cells = conditional(law, is_given, drawn), cells[~is_given]
            law, shift, stretch = rest.law, shift + stretch * rest.shift, stretch * rest.stretch
        return [*parts, (cells, shift + stretch * (0 if law is None else self._declared(f"free{suffix}", law, cells)))]

    def _declared(self, role: str, law: Any, cells: HostArray) -> Array:
        """Its first axis runs over the cells, or over the vectors that begin at them, and is labelled as they are."""
        name, rank = f"{self._name} ({role})", len(self._shape) - (len(law.shape()) > 1)
        places = np.unravel_index(cells, self._shape)[:rank]
        entries = [
            at.astype(str) if labels is None else np.array(as_printed(labels))[at]
            for at, labels in zip(places, self._labels, strict=False)
        ]
        levels, dim = pd.Index(list(map(",".join, zip(*entries, strict=True)))), f"{name}_dim_0"
        self._axes[dim] = Axis(levels, np.ones(len(levels), bool), True, False, [])
        return numpyro.sample(name, law, infer={"dims": dim})


def _part(elements: Elements, cells: HostArray | None) -> Any:
    """Some independent elements or vectors of a prior, by their flat positions; or all, in their own shape."""
    law, shape, mask = elements.base, elements.shape, elements.mask
    if cells is not None:
        try:
            law, shape = at_cells(law, shape, cells), cells.shape
        except NotImplementedError:
            raise ModelError(
                f"A {type(law).__name__} prior cannot be split into its elements. Declare the element that you want "
                "to fix as a site of its own."
            ) from None
        mask = None if mask is None else jnp.broadcast_to(mask, elements.shape).ravel()[cells]
    return law.expand(shape) if mask is None else law.expand(shape).mask(mask)


def _joined(parts: list[tuple[HostArray, Array]]) -> Array:
    cells, values = zip(*parts, strict=True)
    return jnp.concatenate([jnp.ravel(each) for each in values])[np.argsort(np.concatenate(cells))]
