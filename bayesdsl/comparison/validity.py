"""When evidence and its ratios are defined."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpyro.distributions as nd

from bayesdsl.compiler.program import Program
from bayesdsl.errors import ModelError
from bayesdsl.language.model import Model
from bayesdsl.language.statements import Statements, missing_cells_of
from bayesdsl.language.tracing import IMPROPER
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.planning.steps import quoted


def improper_sites(statements: Statements) -> list[str]:
    return [name for name in statements.sites if issubclass(statements.factors[name].family, IMPROPER)]


def refuse_if_improper(m: Model) -> None:
    if improper := improper_sites(m.statements):
        raise ModelError(
            f"The prior of {quoted(improper)} in '{m.name}' is improper, so the evidence has an arbitrary constant. "
            "Give a proper prior that says what you expect (a very wide one is no cure), or use bd.bayes_factor with "
            "method='fractional' or method='intrinsic'."
        )


def refuse_unknown_normalisers(m: Model) -> None:
    with float64():
        statements, program = m.statements, Program.of(m.statements)
    if not statements.observed and not any(factor.role == "factor" for factor in program.factors.values()):
        raise ModelError(f"'{m.name}' has no observed data, so it has no evidence. Bind its outcomes.")
    imputed = set(map(missing_cells_of, statements.imputed))
    for name, factor in program.factors.items():
        if factor.role == "factor":
            what = "is a factor"
        elif not factor.weight.equals(1):
            what = "has a scaled density"
        elif factor.role == "prior" and not factor.mask.equals(1) and name not in imputed:
            what = "has a masked prior"
        else:
            continue
        raise ModelError(
            f"'{name}' {what}, at {factor.line}, so the model's normaliser is unknown and it has no evidence. Write it "
            "as a distribution; for a constraint, use dist.Truncated or dist.Ordered."
        )


def scored_data(statements: Statements) -> tuple[HostArray, HostArray]:
    """Every cell that has a density, in the order declared, and whether that is a probability.

    Censored ones are NaN.
    """
    cells, kinds = [np.zeros(0)], [np.zeros(0, bool)]
    for name, node in statements.observed.items():
        factor = statements.factors[name]
        if not (node.is_constant and factor.mask.is_constant):
            raise ModelError(f"The data of '{name}' depend on an unknown, so its evidence is not that of fixed data.")
        exists = factor.mask.value.reshape(factor.shape + (1,) * (len(node.shape) - len(factor.shape)))
        if statements.scores_imputed_cells(name):
            exists = exists & ~statements.imputed[name]
        cells.append(node.value[np.broadcast_to(exists, node.shape)].astype(float))
        kinds.append(np.full(len(cells[-1]), factor.is_discrete))
    return np.concatenate(cells), np.concatenate(kinds)


def refuse_different_data(models: Mapping[Any, Model]) -> None:
    (first, m), *others = models.items()
    cells, kinds = scored_data(m.statements)
    for label, other in others:
        own_cells, own_kinds = scored_data(other.statements)
        if not np.array_equal(np.sort(cells), np.sort(own_cells), equal_nan=True):
            how = (
                f"{len(cells):,} and {len(own_cells):,} numbers" if len(cells) != len(own_cells) else "different values"
            )
            raise ModelError(
                f"{first!r} and {label!r} observe different data ({how}), so their evidence cannot be compared. Bind "
                "the same rows; and for a transformed outcome, transform the distribution, as LogNormal does."
            )
        if _censoring(m.statements) != _censoring(other.statements):
            raise ModelError(
                f"{first!r} and {label!r} observe different data (their cells are censored at different bounds), so "
                "their evidence cannot be compared."
            )
        if kinds.sum() != own_kinds.sum():
            raise ModelError(
                f"Of {first!r} and {label!r}, one gives the data a probability and the other a density, so their "
                "evidence cannot be compared. Use a discrete distribution in both, or a continuous one."
            )


def _censoring(statements: Statements) -> list[list[float]]:
    return sorted(bounds for each in statements.censored.values() for bounds in each.tolist())


def irregularity(statements: Statements) -> str | None:
    """Why counting parameters, as BIC and AIC do, means nothing for this model."""
    for name, factor in statements.factors.items():
        if factor.family in (nd.MixtureSameFamily, nd.MixtureGeneral):
            return f"'{name}' is a mixture"
    for name, site in statements.sites.items():
        if name in map(missing_cells_of, statements.imputed) and not any(
            name in factor.terms.reads for other, factor in statements.factors.items() if other != name
        ):
            continue
        if site.support.is_discrete and not site.is_outcome:
            return f"'{name}' is discrete, as in a mixture or a change point"
    return None
