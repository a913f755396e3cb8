"""A model without its priors: the distribution of its outcomes, as a function of the sites that they read."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from bayesdsl.dist.truncated import Censored
from bayesdsl.errors import ModelError, quoted
from bayesdsl.language.running import Body, distribution_of
from bayesdsl.language.statements import Statements, missing_cells_of, steps_of
from bayesdsl.numerics.arrays import Array, element_name
from bayesdsl.results.elements import as_printed


class Likelihood:
    """The data that the model is bound to are its design. An outcome's own data give only its shape.

    Attributes:
        outcomes: The names of the observations, and of the outcomes without data.
        parameters: The sites that their distributions read, in the order declared.
    """

    def __init__(self, body: Body, statements: Statements) -> None:
        self._body, self.statements, sites = body, statements, statements.sites
        gaps = set(map(missing_cells_of, statements.imputed))
        self.outcomes = [*statements.observed, *(name for name in sites if sites[name].is_outcome and name not in gaps)]
        if not self.outcomes:
            raise ModelError("The model has no outcome, so it has no likelihood. Declare one with bd.observe.")
        read = {
            site
            for name in self.outcomes
            for factor in (statements.factors[name], statements.factors.get(steps_of(name)))
            for site in (factor.terms.reads - {name} if factor else ())
        }
        if unseen := sorted(read & {*gaps, *self.outcomes}):
            raise ModelError(
                f"Other outcomes depend on {quoted(unseen)}, which was not observed, so the likelihood has no explicit "
                "form. Bind complete data for it."
            )
        self.parameters = {name: site for name, site in sites.items() if name in read}
        if not self.parameters:
            raise ModelError(f"The distribution of {quoted(self.outcomes)} depends on no unknown parameter.")

    def element_names(self, name: str) -> list[str]:
        """As the summary prints them."""
        coords, axes = self.statements.coords, zip(self.statements.dims[name], self.parameters[name].shape, strict=True)
        entries = [as_printed(coords[dim]) if dim in coords else list(map(str, range(size))) for dim, size in axes]
        return [element_name(name, at) for at in itertools.product(*entries)]

    def require_whole_distributions(self) -> None:
        """Refuse a likelihood that does not say what other data could have been seen."""
        for name, factor in self.statements.factors.items():
            if factor.role == "factor":
                raise ModelError(
                    f"'{name}' is a factor, at {factor.line}, so the model does not give its data a distribution. "
                    "Write the term as a distribution."
                )
            if name in self.outcomes and issubclass(factor.family, Censored):
                raise ModelError(
                    f"'{name}' is censored, and the model does not say how the censoring arises, so other data sets "
                    "have no distribution. For the observed information, use bd.mle(m).information."
                )

    def laws(self, values: Mapping[str, Array]) -> list[tuple[Any, Array]]:
        """Each independent part of the data: its distribution, and how many times each of its rows counts.

        The steps of an observed Markov chain are taken given the states before them.
        """
        sites = self.statements.sites
        blanks = {name: np.ones(site.shape, site.variable.dtype) for name, site in sites.items() if name not in values}
        messages, laws = self._body.run(lambda message: {**blanks, **values}.get(message["name"])), []
        for message in (messages[name] for name in self.outcomes):
            pieces = message.get("pieces") if message["is_observed"] else None
            weight = 1.0 if message["scale"] is None else message["scale"]
            laws += [(law, weight) for law, _ in pieces or [(distribution_of(message), None)]]
        return laws
