"""Plans with the discrete sites summed out, and with the labels of a mixture put in. The rules move the other sites.

An exact draw of the sites that were summed out ends each sweep, and one of the labels that were put in begins it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayesdsl.graph.evaluate import Values
from bayesdsl.kernels import slice as slice_sampling
from bayesdsl.kernels.discrete_gibbs import Enumerate
from bayesdsl.kernels.gibbs import VARIATE_WORK
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates
from bayesdsl.kernels.rules import AlternativeDraft, Candidate, Draft, SummedOut, in_parallel
from bayesdsl.language.statements import steps_of
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program import symmetry
from bayesdsl.program.conditionals import enumeration
from bayesdsl.program.labelling import unlabelled_mixtures, with_labels
from bayesdsl.program.program import NotApplicableError
from bayesdsl.program.summing import DiscreteSites, Summation

_SUMMED, _UNSUMMED = ("summed", "summing the discrete sites out"), ("unsummed", "steps given the discrete sites")


@dataclass(frozen=True)
class DrawSummedOut(Kernel):
    discrete: DiscreteSites
    kind = "summed_out"

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        return self.discrete.draw(values, random), state

    def work(self, states: States) -> float:
        trellis, counts = self.discrete.trellis, sum(each.rate.size for each in self.discrete.unseen)
        return trellis.work + (3 + trellis.scores.shape[0]) * CALL_WORK + 2 * VARIATE_WORK * counts


@dataclass(frozen=True)
class DrawLabels(Enumerate):
    """Those of a `MixtureSameFamily`, which last for one sweep."""

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        return [self.choice.draw_on_host(values, np.random.default_rng(0)) for values in chains], ()


def where_it_pays(draft: Draft) -> Draft:
    """The beginning of the first plan, which is the same whether a mixture was written with its labels or without."""
    if draft.requests or draft.program.given:
        return draft
    if draft.starts.summation.pays:
        return _summed(draft) or draft
    labelled = _labelled(draft)
    return draft if labelled is None or Summation(labelled.program).pays else labelled


def the_other_way(draft: Draft) -> AlternativeDraft | None:
    """Where the first plan sums the discrete sites out, one that does not; and the reverse."""
    if draft.requests:
        return None
    if draft.summed is not None:
        return AlternativeDraft(*_UNSUMMED, lambda: draft.as_written)
    summation = Summation(draft.program) if draft.opening else draft.starts.summation
    if not summation.may_apply:
        return AlternativeDraft(*_UNSUMMED, lambda: _labelled(draft)) if unlabelled_mixtures(draft.program) else None
    if summation.measured and not summation.is_small:  # a large mixture has spare components, which only labels move
        return None
    has_chain = any(steps_of(name) in draft.program.factors for name in summation.names)
    if (
        has_chain and not summation.is_small and all(step.exact for step in draft.steps)
    ):  # a gradient costs several sweeps
        return None
    return AlternativeDraft(*_SUMMED, lambda: draft.as_written if draft.opening else _summed(draft))


def _labelled(draft: Draft) -> Draft | None:
    if not unlabelled_mixtures(draft.program):
        return None
    program, points, steps = with_labels(draft.program), list(draft.points), []
    for name in [name for name in program.sites if name not in draft.program.sites]:
        try:
            (choice,), how = enumeration.by_element(program, name)
        except NotApplicableError:
            return None
        points = [{**at, **labels} for at, labels in zip(points, DrawLabels(choice).init(points)[0], strict=True)]
        words, reason = f"enumeration of {choice.states:,} values, {how}", "given labels, the components are simpler"
        steps.append(Candidate.of([name], DrawLabels(choice), words.removesuffix(", "), reason, exact=True))
    return replace(draft.restarted(program), given_points=points, symmetry=None, opening=tuple(steps))


def _summed(draft: Draft) -> Draft | None:
    summation = draft.starts.summation
    if (rewrite := summation.rewrite) is None:
        return None
    (discrete,) = rewrite.after
    (steps, _, states, classes), units = discrete.trellis.scores.shape, discrete.trellis.classes.size
    words = (
        f"exact draw from up to {states:,} joint values"
        if steps == 1
        else f"exact draw of {steps} steps of {states} states"
    )
    words += in_parallel(units) + (", then of the individuals never seen" if discrete.unseen else "")
    reason = "summed out for the other steps" + (
        f", with {units:,} units merged into {classes:,}" if classes < units else ""
    )
    closing = [Candidate.of(discrete.names, DrawSummedOut(discrete), words, reason, exact=True)]
    if discrete.is_beyond is not None:
        step = slice_sampling.by_element(draft.program, discrete.names[0])
        closing.append(replace(step, reason="it has no bound, so it must be able to pass the end of the sum"))
    mixture = of_the_rest = symmetry.find(draft.program, draft.points)
    if mixture is not None:
        renamings = {name: each for name, each in mixture.renamings.items() if name in rewrite.program.sites}
        of_the_rest = replace(mixture, renamings=renamings)
    begun = draft.restarted(rewrite.program)
    return replace(begun, symmetry=of_the_rest, summed=SummedOut(tuple(closing), mixture))
