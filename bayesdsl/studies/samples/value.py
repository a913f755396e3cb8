"""`value_of_sample`: what a further study is worth before deciding.

A rule is learnt from summaries of simulated studies, and scored as for `value_of_information`, so no refit is needed.
"""

from typing import Any, Literal

from bayesdsl.decision.choices.information import InformationValue, value_of_rule
from bayesdsl.decision.choices.losses import Loss
from bayesdsl.decision.choices.regrets import Regrets
from bayesdsl.errors import ModelError
from bayesdsl.language.model import Model, as_model
from bayesdsl.numerics.arrays import float64
from bayesdsl.results.posteriors import Posterior
from bayesdsl.sampling.options import chosen_seed
from bayesdsl.sampling.prediction import matched
from bayesdsl.studies.samples.linking import link_to_the_decision, refuse_other_data
from bayesdsl.studies.samples.summaries import summaries

_MOST_DRAWS = 40_000


def value_of_sample(
    m: Model,
    fit: Any,
    loss: Loss,
    actions: Any,
    *,
    new_levels: Literal["raise", "sample"] = "raise",
    seed: int | None = None,
) -> InformationValue:
    """The expected gain, given `fit`, from seeing the study `m` before deciding.

    `m` holds the new rows alone, with `None` for their outcomes. Sites and levels that `fit` lacks come from their
    priors; but a site that the loss reads gains new ones only with `new_levels="sample"`.
    """
    m, seed, draws = as_model(m), chosen_seed(seed), Posterior(fit, most=_MOST_DRAWS)
    if new_levels not in ("raise", "sample"):
        raise ModelError(f"new_levels= is 'raise' or 'sample'; got {new_levels!r}.")
    with float64():
        study = matched(m, fit, draws, may_add_levels=True)
    if not (outcomes := [name for name in study.outcomes if name not in m.statements.observed]):
        raise ModelError("The study has no outcome to simulate. Bind its new rows with None for the data to come.")
    refuse_other_data(m, fit)
    regrets = Regrets(Posterior(fit, most=_MOST_DRAWS), loss, actions)
    link_to_the_decision(study, draws, regrets.reads, may_add_levels=new_levels == "sample")
    with float64():
        narrow, wide = summaries(study, outcomes, regrets, seed)
    return value_of_rule(regrets, regrets.expected(narrow, wide), ", ".join(outcomes))
