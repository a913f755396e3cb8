"""`predict`: outcomes for the same or new rows, from each draw of a fit."""

from typing import Literal

from bayesdsl.errors import ModelError
from bayesdsl.language.model import Model, as_model
from bayesdsl.numerics.arrays import float64
from bayesdsl.results.arviz import in_groups
from bayesdsl.results.fit import Draws, Fit, labelled
from bayesdsl.results.posteriors import Posterior
from bayesdsl.sampling.options import chosen_seed, refuse_if_too_large
from bayesdsl.sampling.prediction.cells import cell_coords
from bayesdsl.sampling.prediction.matching import Matched, matched
from bayesdsl.sampling.simulation import Simulator

__all__ = ["Matched", "matched", "predict"]


def predict(m: Model, fit: Fit, *, new_levels: Literal["raise", "sample"] = "raise", seed: int | None = None) -> Draws:
    """The posterior predictive of `m`, which may be bound to new rows: its outcomes, sites and deterministics.

    Known levels keep their draws. With `new_levels="sample"`, new ones are drawn from their priors given each draw.
    """
    m, seed = as_model(m), chosen_seed(seed)
    if not isinstance(fit, Fit):
        raise ModelError(f"predict needs the result of bd.fit or bd.load, and got a {type(fit).__name__}.")
    if new_levels not in ("raise", "sample"):
        raise ModelError(f"new_levels= is 'raise' or 'sample'; got {new_levels!r}.")
    draws = Posterior(fit)
    with float64():
        found = matched(m, fit, draws, may_add_levels=new_levels == "sample")
        statements = found.statements
        for name in found.unfitted:
            if statements.factors[name].terms.reads == {name}:
                raise ModelError(f"The fit has no site '{name}', so this is not the model that it was made from.")
        nodes = {name: node for name, node in statements.quantities.items() if not node.reads & found.lacking}
        refuse_if_too_large(nodes, draws.count, "Predict fewer rows at a time, or fit with thin=.")
        values = Simulator(found.body, statements, seed, found.known).run(found.held, draws.count, nodes)
    shaped = {name: draws.in_chains(values[name].reshape(-1, *node.shape)) for name, node in nodes.items()}
    outcomes = [*found.outcomes, *statements.observed]
    dataset = labelled(shaped, statements).assign_coords(cell_coords(statements, outcomes))
    return Draws(in_groups(dataset, outcomes, "posterior_predictive", "predictions"), seed)
