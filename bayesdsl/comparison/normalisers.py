"""Densities that are known only up to a constant, and when that constant cancels between models.

An improper prior leaves an arbitrary factor in the evidence. If every model in a comparison puts the same improper
prior on the same site, the factor is common to all of them, and drops out of their ratios (Jeffreys, 1961).
"""

from collections.abc import Collection, Sequence

import numpy as np

from bayesdsl.errors import ModelError, quoted
from bayesdsl.graph.evaluate import Values, evaluate_on_host
from bayesdsl.language.model import Model
from bayesdsl.language.noiseless import Subspace
from bayesdsl.language.statements import Statements, missing_cells_of, ranges, steps_of
from bayesdsl.language.tracing import IMPROPER
from bayesdsl.numerics.arrays import float64
from bayesdsl.program.program import Program
from bayesdsl.program.transforms import transform_of, unconstrained_name

_TRIAL_POINTS = 5


def improper_sites(statements: Statements) -> list[str]:
    return [name for name in statements.sites if issubclass(statements.factors[name].family, IMPROPER)]


def shared_improper(models: Sequence[Model]) -> list[str]:
    """The improper priors that are the same in all of two or more models.

    NumPyro's ways of writing one count too: a prior that is masked out, and a `factor` that reads only such sites.
    """
    first, *others = (m.statements for m in models)
    if not others:
        return []
    masked = [name for name in first.sites if name in first.dims and first.factors[name].mask.equals(0)]
    improper = [name for name in (*improper_sites(first), *masked) if all(_is_alike(name, first, b) for b in others)]
    factors = [
        name for name, each in first.factors.items() if each.role == "factor" and each.terms.reads <= set(improper)
    ]
    with float64():
        rng = np.random.default_rng(0)
        points = [_random_point(first, improper, rng) for _ in range(_TRIAL_POINTS)]
        return [name for name in improper + factors if all(_has_one_density(name, first, b, points) for b in others)]


def _is_alike(name: str, first: Statements, second: Statements) -> bool:
    """Whether both have a site of this name, with the same elements and the same fixed range."""
    if name not in second.sites:
        return False
    (a, b), both = (first.sites[name], second.sites[name]), (first, second)
    labels = [[each.coords[dim].tolist() for dim in each.dims.get(name, ()) if dim in each.coords] for each in both]
    ends = [[np.broadcast_to(end, each.sites[name].shape) for end in ranges(each.sites)[name]] for each in both]
    return (
        (a.shape, a.support.is_discrete) == (b.shape, b.support.is_discrete)
        and type(a.support.joint) is type(b.support.joint)
        and (labels[0] == labels[1] or not all(labels))
        and all(end is None or end.is_constant for site in (a, b) for end in (site.support.low, site.support.high))
        and np.array_equal(ends[0], ends[1])
    )


def _random_point(statements: Statements, names: Sequence[str], rng: np.random.Generator) -> Values:
    point = {}
    for name in names:
        if (site := statements.sites[name]).support.is_discrete:
            point[name] = np.clip(rng.integers(1, 100, site.shape), *ranges({name: site})[name]).astype(int)
        else:
            transform = transform_of(site)
            noise = {unconstrained_name(name): 2 * rng.normal(size=transform.unconstrained.shape)}
            (point[name],) = evaluate_on_host([transform.value], noise)
    return point


def _has_one_density(name: str, first: Statements, second: Statements, points: Sequence[Values]) -> bool:
    """By value, since one density can be spelt in several ways, as `LogFlat()` and `PowerLaw(-1)` are."""
    if name not in second.factors or second.factors[name].role != first.factors[name].role:
        return False
    terms = [first.factors[name].terms, second.factors[name].terms]
    if not all(node.reads <= points[0].keys() for node in terms):
        return False
    logs = np.array([[each.sum() for each in evaluate_on_host(terms, point)] for point in points])
    return bool(np.allclose(logs[:, 0], logs[:, 1], rtol=1e-9, atol=1e-9))


def refuse_if_improper(m: Model, shared: Collection[str] = ()) -> None:
    if improper := [name for name in improper_sites(m.statements) if name not in shared]:
        raise ModelError(
            f"The prior of {quoted(improper)} in '{m.name}' is improper, so the evidence (marginal likelihood) is "
            "known only up to an arbitrary constant. That constant cancels in a Bayes factor only if every model has "
            "the same prior on a site of the same name and shape. Give the parameter that you are testing a proper "
            "prior that says what you expect, since a very wide one favours the null whatever the data are. Or call "
            "bd.bayes_factor with method='fractional' or method='intrinsic'."
        )


def refuse_unknown_normalisers(m: Model, shared: Collection[str] = ()) -> None:
    with float64():
        statements, program = m.statements, Program.of(m.statements)
    if not statements.observed and not any(factor.role == "factor" for factor in program.factors.values()):
        raise ModelError(f"'{m.name}' has no observed data, so it has no evidence. Pass data for its outcomes.")
    imputed = set(map(missing_cells_of, statements.imputed))
    noiseless = {steps_of(name) for name, site in program.sites.items() if isinstance(site.support.joint, Subspace)}
    for name, factor in program.factors.items():
        if name in shared:
            continue
        advice = "Write the term as a distribution. For a constraint, use dist.Truncated or dist.Ordered."
        if factor.role == "factor":
            what = "is a factor"
        elif not factor.weight.equals(1):
            what = "has a scaled density"
            if factor.role == "likelihood":
                if factor.weight.is_constant and not (factor.weight.value % 1).any():
                    continue
                what, advice = (
                    "has weights that are not whole numbers",
                    "Only frequency weights, which count rows, have one.",
                )
        elif factor.role == "prior" and not factor.mask.equals(1) and name not in imputed | noiseless:
            what = "has a masked prior"
        else:
            continue
        raise ModelError(
            f"'{name}' {what}, at {factor.line}, so the model's normalising constant is unknown and it has no evidence "
            f"(marginal likelihood). {advice}"
        )
