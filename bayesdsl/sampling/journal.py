"""The journal of a warm-up, which a checkpoint holds until there are draws.

A seed fixes every decision of warm-up and of the race. So a run that was broken makes them all again, and reads from
the journal what each finished piece of work gave: the rounds, the steps of the last round, and the blocks of its last
window.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from bayesdsl.graph.node import digest_of
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.runtime import SOURCE_DIGEST
from bayesdsl.sampling.chains import Chains
from bayesdsl.sampling.options import Request

_Result = TypeVar("_Result")  # None, numbers and arrays, or lists and dicts of them
Window = list[tuple[int, HostArray]]
"""The sweeps of each block so far, and what was watched of them."""


class Journal:
    """Without `after_block`, which is given the chains whenever the journal could be saved, it keeps nothing."""

    def __init__(
        self,
        request: Request | None = None,
        saved: Mapping[str, Any] | None = None,
        after_block: Callable[[Chains], None] | None = None,
    ) -> None:
        self._request, self._saved, self._after_block = request, saved, after_block
        self._purpose = ""
        self._chains: dict[str, Chains] = {}
        self._done: dict[str, list[Any]] = {"rounds": [], "steps": []}
        self._window: Window = []
        self._is_within_a_step = False
        self.at_close: Mapping[str, Any] | None = None

    def round(self, chains: Chains, work: Callable[[], _Result]) -> _Result:
        if (self._after_block or self._saved) and chains is not self._chains.get(chains.plan.kind):
            self._enter(chains)
        is_new = not self._has_saved("rounds")
        result = self._noted("rounds", work)
        if is_new:
            self._done["steps"], self._saved = [], None
        return result

    def step(self, work: Callable[[], _Result]) -> _Result:
        """Within a round, whatever reads or changes the chains is a step."""
        self._is_within_a_step = True
        result = self._noted("steps", work)
        self._is_within_a_step = False
        return result

    def window(self, work: Callable[[Window], _Result]) -> _Result:
        """A step that adds to a window, and may be left and taken up again after any block."""
        if self._is_within_a_step:
            return work([])
        if self._saved and not self._has_saved("steps"):
            self._window, self._saved = list(self._saved["window"]), None
        result = self._noted("steps", lambda: work(self._window))
        self._window = []
        return result

    def after_block(self, chains: Chains) -> None:
        if self._after_block is not None and not self._is_within_a_step:
            self._after_block(chains)

    def close(self) -> None:
        """What follows is cut short, and so is no part of the whole warm-up."""
        if self._after_block is not None:
            self.at_close = self._saved or (None if self._is_within_a_step else self.contents())
        self._after_block = None

    def contents(self) -> dict[str, Any]:
        places = {
            kind: [each.sweeps, each.values(), each.tuning, [*each.landmarks.items()]]
            for kind, each in self._chains.items()
        }
        done = {name: list(results) for name, results in self._done.items()}
        return {"purpose": self._purpose, "chains": places, "window": list(self._window), **done}

    def _enter(self, chains: Chains) -> None:
        """Chains go to where they last were. The results that are read on the way there do not depend on it."""
        if not self._chains:
            asked = self._request and [getattr(self._request, name) for name in ("draws", "ess", "monitored")]
            self._purpose = digest_of(SOURCE_DIGEST, asked, chains.count, str(chains.setting.hardware)).hex()
            self._saved = self._saved if self._saved and self._saved["purpose"] == self._purpose else None
        elif chains.setting is not next(iter(self._chains.values())).setting:  # warm-up starts again, on other hardware
            self._after_block = self._saved = None
            return
        self._chains[chains.plan.kind] = chains
        if self._saved and chains.plan.kind in self._saved["chains"]:
            chains.sweeps, values, tuning, landmarks = self._saved["chains"][chains.plan.kind]
            chains.move_to(values)
            chains.take_tuning(tuning)
            chains.landmarks = dict(landmarks)

    def _has_saved(self, kind: str) -> bool:
        return self._saved is not None and len(self._done[kind]) < len(self._saved[kind])

    def _noted(self, kind: str, work: Callable[[], _Result]) -> _Result:
        done = self._done[kind]
        result: _Result = self._saved[kind][len(done)] if self._saved and self._has_saved(kind) else work()
        if self._after_block is not None or self._saved:
            done.append(result)
        return result
