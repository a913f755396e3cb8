"""Judging a run's draws with what is known of the model: its continuous sites, its mixture, its truncations."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayesdsl.dist.sticks import StickBreaking
from bayesdsl.errors import Problem, listed
from bayesdsl.graph import build
from bayesdsl.graph.evaluate import Values
from bayesdsl.graph.node import Node
from bayesdsl.kernels.mode_jumps import ModeJump
from bayesdsl.language.statements import Statements, ranges
from bayesdsl.numerics.arrays import HostArray, positions
from bayesdsl.program.frozen import frozen_element
from bayesdsl.program.program import Program
from bayesdsl.program.underflow import at_an_end
from bayesdsl.results.angles import unwrapped
from bayesdsl.results.compact import flattened, narrowest
from bayesdsl.results.convergence import (
    LONGER_WARMUP,
    Assessment,
    Naming,
    WorstElements,
    burn_in,
    drift_problems,
)
from bayesdsl.results.diagnostics import diagnose
from bayesdsl.results.label_switching import Symmetry, renumbered
from bayesdsl.results.nested_rhat import drifts, remembers
from bayesdsl.results.records import Arrays, StepReport
from bayesdsl.sampling.relabelling import as_judged, changed_by, continuous_sites, without_data

MANY_ELEMENTS = 200
_LAST_WEIGHT = "\0last weight of "
_TOLERATED_USE = 0.05
_TOLERATED_CLIPPING = 0.05  # from here it shows in the quantiles of a summary
_HARMFUL_CLIPPING = 0.005
_DRAWS_TO_SHOW_DRIFT = 8


@dataclass(frozen=True)
class Monitor:
    """Its draws may be as a `Store` holds them."""

    statements: Statements
    program: Program
    symmetry: Symmetry | None
    monitored: Mapping[str, Node]
    point: Values
    """Any feasible one."""

    @property
    def extra_records(self) -> dict[str, Node]:
        """What must be recorded for it, whatever the user keeps."""
        sticks = [
            site
            for name, site in self.statements.sites.items()
            if self.statements.factors[name].family is StickBreaking
        ]
        return {_LAST_WEIGHT + site.name: build.take(site.variable, positions(site.shape)[..., -1]) for site in sticks}

    def assess(self, draws: Arrays, ess: float | None = None) -> Assessment:
        """Given an `ess`, it may stop at an element that fails. Labels are renumbered a block at a time."""
        renamings = self.symmetry.renamings if self.symmetry else {}
        labels = {name for name, each in renamings.items() if each.is_label and not each.axes}
        judged, by = self._comparable(draws, labels)
        order = self.symmetry.order(draws, by) if self.symmetry and by else None

        def prepared(name: str, block: HostArray) -> HostArray:
            return renumbered(block, order) if order is not None and name in labels else block

        found = Assessment.of(judged, continuous_sites(self.statements), self._naming, prepared, ess)
        return replace(found, sorted_by=by)

    def assess_some(self, draws: Arrays) -> Assessment:
        """Of a large quantity only some elements, and of many labels none."""
        flat = {name: flattened(each) for name, each in self._without_many_labels(draws).items()}
        some = {name: each[..., :: 1 + each.shape[2] // MANY_ELEMENTS] for name, each in flat.items()}
        return Assessment.of(some, continuous_sites(self.statements))

    def _without_many_labels(self, draws: Arrays) -> dict[str, HostArray]:
        few = {name: each for name, each in draws.items() if each.dtype.kind == "f" or each[0, 0].size <= MANY_ELEMENTS}
        return self._comparable(few)[0]

    @property
    def _naming(self) -> Naming:
        coords, dims = self.statements.coords, self.statements.dims
        return Naming({name: [coords.get(dim, ()) for dim in dims[name]] for name in dims}, self.statements.imputed)

    def with_labellings(self, steps: Sequence[StepReport], draws: Arrays) -> tuple[StepReport, ...]:
        """The lesser labellings of a mixture are modes too. Their shares go with the first step of its components."""
        reports, has_draws = list(steps), all(each.size for each in draws.values())
        for name, shares in (self.symmetry.minor_labellings(draws) if self.symmetry and has_draws else {}).items():
            k = next(k for k, step in enumerate(steps) if name in step.sites and step.kind != ModeJump.kind)
            reports[k] = replace(steps[k], shares=shares)
        return tuple(reports)

    def burn_in(self, draws: Arrays) -> dict[str, int]:
        """By quantity, how many of the first draws are burn-in, where any are. Many labels are not looked at."""
        counts = {name: int(burn_in(each).max(initial=0)) for name, each in self._without_many_labels(draws).items()}
        return {name: count for name, count in counts.items() if count}

    def by_replicate(self, draws: Arrays, ess: float, r_hat: float) -> tuple[HostArray, dict[str, HostArray]]:
        """Of (chain, draw, replicate, ...): the least ESS of each replicate, and by kind of problem, which have it.

        Components are not sorted, since refits are compared with a truth that has labels of its own.
        """
        continuous, sizes, flags = continuous_sites(self.statements), [], []
        for name in self.monitored:
            each = draws[name].reshape(*draws[name].shape[:3], -1)
            each = unwrapped(each, 0) if name in self.statements.angles else each
            found, is_still = diagnose(each), (each == each[:, :1]).all(axis=1).any(axis=0)
            sizes.append(np.nan_to_num(found.ess_bulk, nan=np.inf))
            flags.append([found.r_hat > r_hat, is_still & (name in continuous), burn_in(each) > 0])
        least = np.concatenate(sizes, axis=1).min(axis=1, initial=np.inf)
        flagged = np.asarray(np.concatenate(flags, axis=2).any(axis=2))
        return least, {"ess": least < ess, "r_hat": flagged[0], "stuck": flagged[1], "burn_in": flagged[2]}

    def remembered(self, landmarks: Arrays, later: Arrays, caution: float = 1.0) -> WorstElements:
        """The scalars in which many chains keep their places, from the landmarks of warm-up to the later draws."""
        if self.symmetry is None:  # nothing is to be sorted, so the draws need no copy
            later = {name: each.mean(axis=1, keepdims=True) for name, each in later.items()}
        both, scalars = self._in_sequence(landmarks, later)
        times = next(iter(landmarks.values())).shape[1]
        return self._flagged(
            {
                name: remembers(each[:, :times], each[:, times:].mean(axis=1), scalars, caution)
                for name, each in both.items()
            }
        )

    def start_dependence(self, landmarks: Arrays | None, draws: Arrays) -> list[Problem]:
        """The problems of many chains that only a look back at warm-up shows."""
        is_brief = next(iter(draws.values())).shape[1] < _DRAWS_TO_SHOW_DRIFT
        if landmarks is None:
            message = "The run is too short to check that the chains have converged. Give a longer warmup=."
            return [Problem("short_warmup", message)] if is_brief else []
        if remembered := self.remembered(landmarks, draws):
            message = (
                f"The chains have not converged: for {listed(remembered.values())}, some or all of the chains are "
                f"still where they were halfway through warm-up. {LONGER_WARMUP}"
            )
            return [Problem("start_dependence", message, remembered)]
        if not is_brief:
            return []
        both, scalars = self._in_sequence({name: each[:, -2:] for name, each in landmarks.items()}, draws)
        return drift_problems(self._flagged({name: drifts(each, scalars) for name, each in both.items()}))

    def _flagged(self, flags: Arrays) -> WorstElements:
        naming = Naming(cells=self.statements.imputed)
        return {name: naming.worst(name, each) for name, each in flags.items() if each.any()}

    def _in_sequence(self, earlier: Arrays, later: Arrays) -> tuple[dict[str, HostArray], int]:
        def joined(name: str) -> HostArray:
            first, last = (without_data(self.statements, name, each[name]) for each in (earlier, later))
            return np.concatenate([first.astype(narrowest(first)), last], axis=1)

        both, _ = self._comparable({name: joined(name) for name in later})
        return {name: each for name, each in both.items() if each.size}, sum(each[0, 0].size for each in both.values())

    def _comparable(self, draws: Arrays, unsorted: Collection[str] = ()) -> tuple[dict[str, HostArray], str | None]:
        """The monitored draws; where labels have switched, with the components sorted by the site that is named."""
        symmetry, names = self.symmetry, [name for name in self.monitored if name in draws]
        by = symmetry.switched_by(draws) if symmetry and symmetry.renamings.keys() & set(names) else None
        if symmetry is not None and by is not None:
            derived = {name: node for name, node in self.monitored.items() if name not in self.statements.sites}
            some = {name: each for name, each in draws.items() if name not in unsorted}
            draws, changed = {**draws, **symmetry.sorted_by(some, by)}, changed_by(symmetry, derived, self.point)
            names = [name for name in names if name not in changed]
        return as_judged(self.statements, {name: draws[name] for name in names}), by

    def still(self, draws: Arrays) -> dict[str, HostArray]:
        """By discrete site that has any, the elements with one value in all draws."""
        sites = [
            name for name, site in self.program.sites.items() if name in self.monitored and site.support.is_discrete
        ]
        found = {name: draws[name].min(axis=(0, 1)) == draws[name].max(axis=(0, 1)) for name in sites}
        return {name: each for name, each in found.items() if each.any()}

    def frozen(self, draws: Arrays, states: Sequence[Values]) -> list[Problem]:
        """The problem of discrete sites that have one value in all draws, and are not certain."""
        found = {}
        for name, still in self.still(draws).items():
            count = math.prod(draws[name].shape[:2])
            if (k := frozen_element(self.program, name, still, states, count)) is not None:
                found[name] = self._naming.worst(name, positions(still.shape) == k)
        message = (
            f"Every draw of {listed(found.values())} has the same value, although other values are about as probable. "
            "The sampler is stuck, because that value can change only if other parameters change at the same time. "
            "Write one of those parameters as a function of the others, for example a total as the sum of its parts."
        )
        return [Problem("frozen", message, found)] if found else []

    def clipped(self, draws: Arrays, harmful: Collection[str]) -> list[Problem]:
        """The problem of draws at the end of the floats. Those of the `harmful` sites also bias the other sites."""
        found, is_biased = {}, False
        for name, (low, high) in ranges(self.statements.sites).items():
            factor = self.statements.factors[name]
            is_meant = factor.family is StickBreaking or factor.atoms is not None  # vanishing weights; point masses
            if name not in self.monitored or draws[name].dtype.kind != "f" or is_meant or not draws[name].size:
                continue
            extremes = np.stack([draws[name].min(axis=(0, 1)), draws[name].max(axis=(0, 1))])
            high = np.array(np.inf) if self.statements.sites[name].event_shape and (high == 1).all() else high
            if at_an_end(extremes, low, high).any():
                share = np.mean([at_an_end(chain, low, high).mean(axis=0) for chain in draws[name]], axis=0)
                if share.max() > (_HARMFUL_CLIPPING if name in harmful else _TOLERATED_CLIPPING):
                    found[name] = f"{self._naming.worst(name, share)} ({share.max():.0%} of draws)"
                    is_biased |= name in harmful
        harm = "may bias other parameters" if is_biased else "makes logs, ratios and comparisons of such draws wrong"
        message = (
            f"The posterior of {listed(found.values())} comes closer to an end of its range than a float can "
            f"represent. Those draws are rounded to that end, which {harm}. Use a prior with less mass there, such as "
            "one with a larger concentration, or write the model in terms of the parameter's log or logit."
        )
        return [Problem("underflow", message, found)] if found else []

    def truncations(self, draws: Arrays) -> list[Problem]:
        problems = []
        for key in self.extra_records:
            name = key.removeprefix(_LAST_WEIGHT)
            rows = (
                sum(factor.terms.size for factor in self.statements.factors.values() if name in factor.terms.reads) - 1
            )
            in_use = float((1 - (1 - np.minimum(draws[key], 1)) ** rows).mean(axis=(0, 1)).max())
            if in_use > _TOLERATED_USE:
                message = (
                    f"The stick-breaking prior of '{name}' has too few components: the last one would hold data in "
                    f"{in_use:.0%} of draws. Give StickBreaking a larger size than "
                    f"{self.statements.sites[name].shape[-1]}."
                )
                problems.append(Problem("truncation", message, [name]))
        return problems
