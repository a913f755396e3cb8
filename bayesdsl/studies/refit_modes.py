"""The search for modes in refits, where each replicate has its own.

A search takes far longer than a refit. So a few replicates are searched first, and the rest only if those needed it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayesdsl import thresholds
from bayesdsl.graph.evaluate import Values
from bayesdsl.graph.node import variable
from bayesdsl.kernels.mode_jumps import ModeJump, table_of
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.search.modes import Modes, find_modes
from bayesdsl.search.space import SearchSpace

_SPARE_ROWS = 3


@dataclass(frozen=True)
class ModesOfReplicates:
    """For one part of a model. The table of a replicate's modes goes with its chains, as its data do."""

    jump: ModeJump
    blank: dict[str, HostArray]
    """A table under which no chain jumps."""

    @classmethod
    def if_needed(
        cls, space: SearchSpace, pilots: Sequence[Sequence[Values]], rng: np.random.Generator
    ) -> "ModesOfReplicates | None":
        """Each pilot is a replicate's plain starts. None if they lead to its only mode, or searches are in vain."""
        searches, failures = list[tuple[Modes, Sequence[Values]]](), 0
        for starts in pilots:
            if (found := find_modes(space, starts[0], rng)) is not None and found.is_confirmed:
                searches.append((found, starts))
            elif (failures := failures + 1) > len(searches) + 1:
                return None
        if all(len(found.notable) == 1 and found.is_reached_from(starts) for found, starts in searches):
            return None
        rows = min(max(len(found.notable) for found, _ in searches) + _SPARE_ROWS, thresholds.MOST_MODES)
        blank = table_of(searches[0][0].notable[:1], rows)
        table = {key: variable(f"\0{key} of {space.suspects[0]}", array.shape) for key, array in blank.items()}
        return cls(ModeJump(space, table), {min(table[key].reads): array for key, array in blank.items()})

    def starts(self, start: Values, chains: int, rng: np.random.Generator) -> list[dict[str, HostArray]]:
        """New values for each chain of the replicate whose data are in `start`."""
        if (found := find_modes(self.jump.space, start, rng)) is None:
            return [{} for _ in range(chains)]
        return [found.start(chain, rng) | self._table(found) for chain in range(chains)]

    def _table(self, found: Modes) -> dict[str, HostArray]:
        rows = self.jump.count
        if not found.is_confirmed or found.shares[rows:].sum() > thresholds.NOTABLE_SHARE:
            return self.blank
        return {min(self.jump.table[key].reads): each for key, each in table_of(found.notable[:rows], rows).items()}
