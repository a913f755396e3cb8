"""When the evidence, its ratios and the information criteria are defined, and the refusals where they are not."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as nd

from bayesdsl.approximate.density import ParameterDensity
from bayesdsl.errors import ModelError
from bayesdsl.language.model import Model
from bayesdsl.language.statements import Factor, Statements, steps_of
from bayesdsl.numerics.arrays import HostArray


class ScoredData(NamedTuple):
    """Every cell that has a density, in the order declared."""

    values: HostArray
    """Censored ones are NaN."""
    is_discrete: HostArray
    frequencies: HostArray

    @property
    def tally(self) -> HostArray:
        """The different values, over how often each occurs."""
        values, index = np.unique(self.values, return_inverse=True)
        return np.stack([values, np.bincount(index, self.frequencies)])


def scored_data(statements: Statements) -> ScoredData:
    parts = [np.zeros((3, 0))]
    for name, node in statements.observed.items():
        factor = statements.factors[name]
        if not (node.is_constant and factor.mask.is_constant):
            raise ModelError(
                f"The observed values of '{name}' depend on an unknown, so they are not fixed data and have no "
                "evidence. Observe the raw data, and put the unknown in their distribution."
            )
        shape = factor.shape
        if (steps := statements.factors.get(steps_of(name))) is not None:
            shape = (*shape[: steps.time_axis], 1, *shape[steps.time_axis :])
        by_cell = shape + (1,) * (len(node.shape) - len(shape))
        exists = factor.mask.value.reshape(by_cell)
        if statements.scores_imputed_cells(name):
            exists = exists & ~statements.imputed[name]
        counts = frequencies(factor).reshape(by_cell) if _has_frequencies(factor) else 1
        has_mass = np.asarray(factor.is_discrete)
        if factor.atoms is not None and factor.atoms.is_constant:
            has_mass = np.broadcast_to(factor.atoms.value, factor.shape).reshape(by_cell) & ~np.isnan(node.value)
        columns = np.array(np.broadcast_arrays(node.value, has_mass, counts), float)
        parts.append(columns[:, np.broadcast_to(exists, node.shape)])
    return ScoredData(*np.hstack(parts))


def refuse_different_data(models: Mapping[Any, Model]) -> None:
    (first, m), *others = models.items()
    data = scored_data(m.statements)
    for label, other in others:
        own = scored_data(other.statements)
        if not np.array_equal(data.tally, own.tally, equal_nan=True):
            sizes = int(data.frequencies.sum()), int(own.frequencies.sum())
            how = f"{sizes[0]:,} and {sizes[1]:,} numbers" if sizes[0] != sizes[1] else "different values"
            raise ModelError(
                f"{first!r} and {label!r} observe different data ({how}), so they cannot be compared. Give both models "
                "the same rows. To compare a transformed outcome, transform its distribution and not the data: write "
                "LogNormal for y, not Normal for log(y)."
            )
        if _censoring(m.statements) != _censoring(other.statements):
            raise ModelError(
                f"{first!r} and {label!r} observe different data (their cells are censored at different bounds), so "
                "their evidence cannot be compared."
            )
        if data.is_discrete @ data.frequencies != own.is_discrete @ own.frequencies:
            raise ModelError(
                f"Of {first!r} and {label!r}, one gives the data a probability and the other a density, so their "
                "evidence cannot be compared. Use a discrete distribution in both, or a continuous one."
            )


def _censoring(statements: Statements) -> list[list[float]]:
    return sorted(bounds for each in statements.censored.values() for bounds in each.tolist())


def irregularity(density: ParameterDensity) -> str | None:
    """Why the parameters have no single smooth mode. A mixture prior or a discrete gap is no such reason."""
    for name, factor in density.statements.factors.items():
        is_of_data = factor.role == "likelihood" or name in density.gaps
        if is_of_data and factor.family in (nd.MixtureSameFamily, nd.MixtureGeneral):
            return f"'{name}' is a mixture"
    for name, site in density.sites.items():
        if site.support.is_discrete:
            return f"'{name}' is discrete, as in a mixture or a change point"
    return None


def ambiguous(factor: Factor, what: str) -> ModelError:
    return ModelError(
        f"{what} cannot tell whether the factor '{factor.name}' is a prior, more data or part of the rows' density. "
        "Write it as a distribution, such as dist.Truncated."
    )


def frequencies(factor: Factor) -> HostArray:
    """How many rows each term of an observation stands for."""
    if not _has_frequencies(factor):
        raise ModelError(
            f"The weights of '{factor.name}' are not whole numbers of rows, so BIC, AIC, DIC and LOO are undefined."
        )
    return np.asarray(factor.weight.value)


def _has_frequencies(factor: Factor) -> bool:
    return factor.weight.is_constant and not (factor.weight.value % 1).any()
