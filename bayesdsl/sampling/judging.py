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
from bayesdsl.results.convergence import Assessment
from bayesdsl.results.labels import Symmetry
from bayesdsl.sampling.relabelling import changed_by, continuous_sites

_LAST_WEIGHT = "\0last weight of "
_TOLERATED_USE = 0.05


@dataclass(frozen=True)
class Judge:
    statements: Statements
    symmetry: Symmetry | None
    monitored: Mapping[str, Node]

    @property
    def sentinels(self) -> dict[str, Node]:
        """What must be recorded for it, whatever the user keeps."""
        sticks = [
            site
            for name, site in self.statements.sites.items()
            if self.statements.factors[name].family is StickBreaking
        ]
        return {_LAST_WEIGHT + site.name: build.take(site.variable, positions(site.shape)[..., -1]) for site in sticks}

    def assess(self, draws: Mapping[str, HostArray], point: Values, largest: float = math.inf) -> Assessment:
        """Of the quantities with up to `largest` elements. Where labels have switched, components are sorted first."""
        symmetry, names = self.symmetry, [name for name, node in self.monitored.items() if node.size <= largest]
        draws = {name: array for name, array in draws.items() if math.prod(array.shape[2:]) <= largest}
        by = symmetry.switched_by(draws) if symmetry and symmetry.renamings.keys() & set(names) else None
        if symmetry is not None and by is not None:
            derived = {name: node for name, node in self.monitored.items() if name not in self.statements.sites}
            draws, changed = symmetry.sorted_by(draws, by), changed_by(symmetry, derived, point)
            names = [name for name in names if name not in changed]
        return replace(
            Assessment.of({name: draws[name] for name in names}, continuous_sites(self.statements)), sorted_by=by
        )

    def truncations(self, draws: Mapping[str, HostArray]) -> list[str]:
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
