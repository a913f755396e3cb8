"""Whether a fit is of this model and data, even if another version or machine made it."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from bayesdsl.errors import ModelError
from bayesdsl.graph import build
from bayesdsl.graph.evaluate import Values, evaluate_on_host
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.node import constant, ordered
from bayesdsl.language.fingerprints import Fingerprint
from bayesdsl.language.model import Model
from bayesdsl.language.statements import Statements
from bayesdsl.language.text import cleaned
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.results.draws import SAMPLE_DIMS
from bayesdsl.results.fit import Fit
from bayesdsl.results.records import Identity
from bayesdsl.sampling.each_draw import in_each_draw, site_draws

_TOLERANCE = 1e-9
_TOLERANCE_OF_DRAWS = 1e-6  # of thousands, some are badly conditioned
_ROUNDING = 1e-13


def require_same_model(m: Model, fit: Fit, needer: str) -> None:
    """Refuse, naming the change, unless the fit is of this model and data."""
    if not isinstance(fit, Fit):
        raise ModelError(
            f"{needer} needs the result of bd.fit for this very model and data; got a {type(fit).__name__}."
        )
    # A callback may call into other modules, which no fingerprint covers.
    if fit.fingerprint != m.fingerprint or _uses(m.statements, "pure_callback"):
        with float64():
            change = (
                _change_of_data(m, fit) or _change_of_model(m.statements, fit.identity) or _change_elsewhere(m, fit)
            )
        if change:
            raise ModelError(
                f"{needer} needs a fit of this very model and data, but {change} changed after the fit was made. "
                "Use the model and data that were fitted, or fit the new ones with bd.fit."
            )


def identity_of(statements: Statements, points: Sequence[Values]) -> Identity:
    terms = {name: factor.terms for name, factor in statements.factors.items()}
    ends = {
        f"{name} ({side})": build.broadcast(constant(np.inf) if node is None else node, site.shape)
        for name, site in statements.sites.items()
        for side, node in (("lower", site.support.low), ("upper", site.support.high))
    }
    parts = (terms, statements.deterministics, ends)
    nodes = [node for part in parts for node in part.values()]
    sums = iter(np.array([[_sums(each) for each in evaluate_on_host(nodes, at)] for at in points]).swapaxes(0, 1))
    stacked = {name: np.stack([at[name] for at in points]) for name in statements.sites}
    return Identity(stacked, *({name: next(sums) for name in part} for part in parts))


def _sums(array: HostArray) -> list[float]:
    """Of the finite elements: their size, their sum, a sum by place that shows their order, and their share."""
    flat = np.nan_to_num(np.ravel(array).astype(float), copy=False, nan=0, posinf=0, neginf=0)
    by_place = np.arange(1, flat.size + 1) * 40503 % 65521 / 65521
    return [np.abs(flat).sum(), flat.sum(), (flat * by_place).sum(), np.isfinite(array).mean() if flat.size else 1]


def _uses(statements: Statements, op: str) -> bool:
    roots = [*(factor.terms for factor in statements.factors.values()), *statements.deterministics.values()]
    return any(op in node.ops for node in ordered(roots))


def _change_elsewhere(m: Model, fit: Fit) -> str | None:
    """One that shows at no saved point, as a distant cut-off does not."""
    old, new = Fingerprint.read(fit.fingerprint), Fingerprint.read(m.fingerprint)
    if old.tracer == new.tracer:
        return None if old.outline == new.outline else "a formula or a constant of the model"
    return _change_in_draws(m.statements, fit) if fit.dataset.sizes["draw"] else None


def _change_in_draws(statements: Statements, fit: Fit) -> str | None:
    """Whatever version made them, the draws must be possible, and must give the quantities that are stored."""
    stored, count = frozenset(statements.sites) & frozenset(fit), math.prod(fit.dataset.sizes[d] for d in SAMPLE_DIMS)
    quantities = {
        name: node for name, node in statements.deterministics.items() if name in fit and node.reads <= stored
    }
    possible = {
        name: apply(lambda terms: (terms > -np.inf).all(), factor.terms)
        for name, factor in statements.factors.items()
        if factor.role == "factor" and factor.terms.reads <= stored
    }
    if not (nodes := quantities | possible):
        return None
    found = in_each_draw(list(nodes.values()), site_draws(statements, fit, stored), count)
    for name, values in zip(nodes, found, strict=True):
        if name in possible and not values.all():
            return f"the log density of '{name}'"
        if name in quantities:
            saved = fit[name].to_numpy().reshape(values.shape).astype(float)
            if not np.isclose(values, saved, _TOLERANCE_OF_DRAWS, _TOLERANCE_OF_DRAWS, equal_nan=True).all():
                return f"the quantity '{name}'"
    return None


def _change_of_data(m: Model, fit: Fit) -> str | None:
    statements, indexes = m.statements, fit.dataset.indexes
    for name, digest in m.body.arguments.passed.digests.items():
        if fit.arguments.get(name, digest) != digest:
            return f"the argument {name}"
    for dim, levels in statements.coords.items():
        if dim not in indexes or cleaned(indexes[dim]).tolist() != levels.tolist():
            return f"the labels of '{dim}'"
    for name, draws in fit.items():
        if statements.dims.get(name) != draws.dims[2:]:
            return f"the name or the axes of '{name}'"
    for name, node in statements.observed.items():
        if node.is_constant and name in fit.observed:
            old, new = fit.observed[name].to_numpy(), node.value
            if old.shape != new.shape or not np.allclose(old, new, _ROUNDING, 0, equal_nan=True):
                return f"the data of '{name}'"
    return None


def _change_of_model(statements: Statements, old: Identity | None) -> str | None:
    if old is None:
        return "the model"
    before = {name: (array.shape[1:], array.dtype.kind == "f") for name, array in old.points.items()}
    now = {name: (site.shape, site.variable.dtype.kind == "f") for name, site in statements.sites.items()}
    if changed := [name for name in before | now if before.get(name) != now.get(name)]:
        return f"the site '{changed[0]}'"
    points = [dict(zip(old.points, at, strict=True)) for at in zip(*old.points.values(), strict=True)]
    new = identity_of(statements, points)
    # Version 0.1.0 did not see the bounds of a site that is declared in a scan.
    scanned = tuple(f"{name} (" for name, site in statements.sites.items() if site.is_scanned)
    unseen = {key for key, sums in old.bounds.items() if not sums.any() and key.startswith(scanned)}
    for words, saved, found in (
        ("the log density of", old.densities, new.densities),
        ("the quantity", old.deterministics, new.deterministics),
        ("the bound", old.bounds, {**new.bounds, **{key: old.bounds[key] for key in unseen}}),
    ):
        if changed := [name for name in {**saved, **found} if not _agree(name, saved, found)]:
            return f"{words} '{changed[0]}'"
    return None


def _agree(name: str, saved: Mapping[str, HostArray], found: Mapping[str, HostArray]) -> bool:
    if name not in saved or name not in found:
        return False
    slack = _TOLERANCE * (1 + np.nan_to_num(saved[name][:, :1]))
    return bool(np.isclose(saved[name], found[name], 0, slack, equal_nan=True).all())
