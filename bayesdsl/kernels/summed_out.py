"""A plan with the discrete sites summed out. The rules move the rest, and an exact draw of them ends each sweep."""

from dataclasses import dataclass, replace

from bayesdsl import thresholds
from bayesdsl.graph.evaluate import Values
from bayesdsl.kernels.gibbs import VARIATE_WORK
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates
from bayesdsl.kernels.rules import AlternativeDraft, Candidate, Draft, SummedOut, in_parallel
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program import symmetry
from bayesdsl.program.summing import DiscreteSites


@dataclass(frozen=True)
class DrawSummedOut(Kernel):
    discrete: DiscreteSites
    kind = "summed_out"

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        return self.discrete.draw(values, random), state

    def work(self, states: States) -> float:
        trellis, counts = self.discrete.trellis, sum(each.rate.size for each in self.discrete.unseen)
        return trellis.work + (3 + trellis.scores.shape[0]) * CALL_WORK + 2 * VARIATE_WORK * counts


def where_it_pays(draft: Draft) -> Draft:
    """The beginning of the first plan."""
    return (_summed(draft) if not draft.requests and draft.starts.summation.pays else None) or draft


def the_other_way(draft: Draft) -> AlternativeDraft | None:
    """Where the first plan sums the discrete sites out, one that does not; and the reverse."""
    summation = draft.starts.summation
    if (summed := draft.summed) is not None:
        return AlternativeDraft("unsummed", "steps given the discrete sites", lambda: summed.whole)
    if draft.requests or not summation.may_apply:
        return None
    is_small = draft.program.size(summation.neighbours) <= thresholds.LARGEST_FITTED_BLOCK
    is_exact = all(step.exact for step in draft.steps if not set(step.sites).isdisjoint(summation.neighbours))
    if is_exact and not (is_small and summation.has_discrete_data):
        return None
    return AlternativeDraft("summed", "summing the discrete sites out", lambda: _summed(draft))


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
    redraw = Candidate.of(discrete.names, DrawSummedOut(discrete), words, reason, exact=True)
    mixture = of_the_rest = symmetry.find(draft.program, draft.points)
    if mixture is not None:
        renamings = {name: each for name, each in mixture.renamings.items() if name in rewrite.program.sites}
        of_the_rest = replace(mixture, renamings=renamings)
    begun = draft.restarted(rewrite.program)
    return replace(begun, symmetry=of_the_rest, summed=SummedOut(draft, redraw, mixture))
