"""Judging a run's draws with what is known of the model: its continuous sites, its mixture, its truncations."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from bayesdsl.dist.sticks import StickBreaking
from bayesdsl.graph import build
from bayesdsl.graph.evaluate import Values
from bayesdsl.graph.node import Node
from bayesdsl.language.statements import Statements
from bayesdsl.numerics.arrays import HostArray, positions
from bayesdsl.results.convergence import LONGER_WARMUP, Assessment, drift_in_words, listed, worst_element
from bayesdsl.results.groups import drifts, remembers
from bayesdsl.results.labels import Symmetry
from bayesdsl.sampling.relabelling import changed_by, continuous_sites, without_data

_LAST_WEIGHT = "\0last weight of "
_TOLERATED_USE = 0.05
_DRAWS_TO_SHOW_DRIFT = 8

Draws = Mapping[str, HostArray]


@dataclass(frozen=True)
class Judge:
    statements: Statements
    symmetry: Symmetry | None
    monitored: Mapping[str, Node]
    point: Values
    """Any feasible one."""

    @property
    def sentinels(self) -> dict[str, Node]:
        """What must be recorded for it, whatever the user keeps."""
        sticks = [
            site
            for name, site in self.statements.sites.items()
            if self.statements.factors[name].family is StickBreaking
        ]
        return {_LAST_WEIGHT + site.name: build.take(site.variable, positions(site.shape)[..., -1]) for site in sticks}

    def assess(self, draws: Draws, largest: float = math.inf) -> Assessment:
        """Of the quantities with up to `largest` elements."""
        judged, by = self._comparable({name: each for name, each in draws.items() if each[0, 0].size <= largest})
        coords = self.statements.coords
        labels = {name: [coords.get(dim, ()) for dim in dims] for name, dims in self.statements.dims.items()}
        return replace(Assessment.of(judged, continuous_sites(self.statements), labels), sorted_by=by)

    def remembered(self, landmarks: Draws, later: Draws, caution: float = 1.0) -> list[str]:
        """The scalars in which many chains keep their places, from the landmarks of warm-up to the later draws."""
        both, scalars = self._in_sequence(landmarks, later)
        times = next(iter(landmarks.values())).shape[1]
        return _flagged(
            {
                name: remembers(each[:, :times], each[:, times:].mean(axis=1), scalars, caution)
                for name, each in both.items()
            }
        )

    def unforgotten(self, landmarks: Draws | None, draws: Draws) -> list[str]:
        """The problems of many chains that only a look back at warm-up shows."""
        is_brief = next(iter(draws.values())).shape[1] < _DRAWS_TO_SHOW_DRIFT
        if landmarks is None:
            return [
                "The run is too short to show that the chains forgot their starts. Give a longer warmup=."
            ] * is_brief
        if remembered := self.remembered(landmarks, draws):
            return [
                f"The chains have not forgotten their starts: in {listed(remembered)}, some or all are still where "
                f"they were halfway through warm-up. {LONGER_WARMUP}"
            ]
        if not is_brief:
            return []
        both, scalars = self._in_sequence({name: each[:, -2:] for name, each in landmarks.items()}, draws)
        drifting = _flagged({name: drifts(each, scalars) for name, each in both.items()})
        return [drift_in_words(drifting)] * bool(drifting)

    def _in_sequence(self, earlier: Draws, later: Draws) -> tuple[dict[str, HostArray], int]:
        both, _ = self._comparable({name: np.concatenate([earlier[name], later[name]], axis=1) for name in later})
        return {name: each for name, each in both.items() if each.size}, sum(each[0, 0].size for each in both.values())

    def _comparable(self, draws: Draws) -> tuple[dict[str, HostArray], str | None]:
        """The monitored draws; where labels have switched, with the components sorted by the site that is named."""
        symmetry, names = self.symmetry, [name for name in self.monitored if name in draws]
        by = symmetry.switched_by(draws) if symmetry and symmetry.renamings.keys() & set(names) else None
        if symmetry is not None and by is not None:
            derived = {name: node for name, node in self.monitored.items() if name not in self.statements.sites}
            draws, changed = symmetry.sorted_by(draws, by), changed_by(symmetry, derived, self.point)
            names = [name for name in names if name not in changed]
        return {name: without_data(self.statements, name, draws[name]) for name in names}, by

    def truncations(self, draws: Draws) -> list[str]:
        problems = []
        for key in self.sentinels:
            name = key.removeprefix(_LAST_WEIGHT)
            rows = (
                sum(factor.terms.size for factor in self.statements.factors.values() if name in factor.terms.reads) - 1
            )
            in_use = float((1 - (1 - np.minimum(draws[key], 1)) ** rows).mean(axis=(0, 1)).max())
            if in_use > _TOLERATED_USE:
                problems.append(
                    f"The posterior runs into the truncation of '{name}': its last component would hold data in "
                    f"{in_use:.0%} of draws. Give StickBreaking a larger size than "
                    f"{self.statements.sites[name].shape[-1]}."
                )
        return problems


def _flagged(flags: Mapping[str, HostArray]) -> list[str]:
    return [worst_element(name, each) for name, each in flags.items() if each.any()]
