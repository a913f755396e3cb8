"""A call of `fit`: the arguments that decide the draws, and the earlier run that it goes on from, if any.

That run is the fit in `resume=`, or the one in the file that `checkpoint=` keeps up to date.
"""

import dataclasses
import io
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesdsl import kernels as requests
from bayesdsl import thresholds
from bayesdsl.errors import ModelError, warn
from bayesdsl.kernels.requests import checked_requests
from bayesdsl.language.model import Model, starting_values
from bayesdsl.results.compact import as_held
from bayesdsl.results.files import PathName, as_path, refuse_if_unwritable
from bayesdsl.results.fit import Fit
from bayesdsl.results.records import Arrays, SamplerState
from bayesdsl.sampling.devices.hardware import Machines
from bayesdsl.sampling.identity import require_same_model
from bayesdsl.sampling.options import Request, chosen_names, positive_number, whole_number
from bayesdsl.sampling.relabelling import without_data

_WITHOUT_FUNCTIONS = {"RandomWalk": requests.RandomWalk, "Slice": requests.Slice, "NUTS": requests.NUTS}

SECONDS_APART = 2.0
_LARGEST_SHARE = 0.05  # of the time
_MUST_MATCH = frozenset({"seed", "thin", "keep", "warmup", "init", "kernels"})


class Default(int):
    """A default that can be told from the same number when it is given."""


@dataclass(frozen=True)
class Call:
    model: Model
    request: Request
    seed: int | None
    kernels: Mapping[Any, Any] | None
    init: Arrays
    stated: frozenset[str]
    """The arguments that were not left out."""
    earlier: Fit | None = None
    """The fit to go on from. `request.draws` counts its draws too."""
    journal: Mapping[str, Any] | None = None
    """Or that of a warm-up to go on with."""

    @classmethod
    def of(cls, m: Model, **arguments: Any) -> "Call":
        given = {name: each for name, each in arguments.items() if each is not None and not isinstance(each, Default)}
        if "draws" in given and "ess" in given:
            raise ModelError(
                "Give draws= for a fixed number of draws, or ess= to run until that effective sample size is reached, "
                "but not both."
            )
        init = starting_values(m, given.get("init", {}))

        def whole(name: str, least: int) -> int | None:
            return whole_number(name, given[name], least) if name in given else None

        statements = m.statements
        quantities = {name: site.variable for name, site in statements.sites.items()} | dict(statements.deterministics)
        storable = {name: quantities[name] for name in statements.dims if name in quantities}
        stored = chosen_names("keep", given.get("keep"), storable)
        if "keep" not in given:
            stored = {name: node for name, node in stored.items() if name not in statements.parts}
        request = Request(
            whole("chains", 1),
            whole("draws", 1),
            whole("warmup", 0),
            positive_number("ess", given.get("ess", thresholds.DEFAULT_ESS)),
            whole("thin", 1) or 1,
            stored,
            chosen_names("monitor", given.get("monitor"), stored),
        )
        return cls(m, request, whole("seed", 0), given.get("kernels"), init, frozenset(given))

    @property
    def ess(self) -> float | None:
        return self.request.ess if self.request.draws is None else None

    @property
    def described_kernels(self) -> list[list[Any]]:
        return [
            [list(sites), type(each).__name__, getattr(each, "scale", None)]
            for sites, each in checked_requests(self.model.statements, self.kernels).items()
        ]

    def resuming(self, fit: Fit) -> "Call":
        """With `draws` more than the fit has. What was left out is as it was."""
        state = self.checked_state(fit, "resume=")
        if conflict := self.conflict(fit, state, self.stated - {"kernels"}):
            raise ModelError(
                f"resume= continues a fit with its original settings, but {conflict}. Leave that argument out, or "
                "start a new fit."
            )
        stored = {name: self.request.stored[name] for name in fit}
        request = dataclasses.replace(
            self.request,
            draws=self.request.draws and self.request.draws + fit.dataset.sizes["draw"],
            warmup=state.warmup,
            thin=state.thin // fit.thinned_for_memory,
            stored=stored,
            monitored=chosen_names(
                "monitor", self.request.monitored if "monitor" in self.stated else state.monitor, stored
            ),
        )
        kernels = self.kernels if "kernels" in self.stated else _rebuilt(state.kernels)
        return dataclasses.replace(self, request=request, kernels=kernels, init=state.init).after(fit)

    def after(self, fit: Fit) -> "Call":
        """Going on from the fit; or, if its warm-up was cut short, starting again with its seed."""
        request, state = dataclasses.replace(self.request, chains=fit.dataset.sizes["chain"]), fit.state
        is_warm = state is not None and state.position > 0 and fit.warmup >= (state.warmup or 0)
        earlier, journal = (fit, None) if is_warm else (None, state.journal if state else None)
        return dataclasses.replace(self, request=request, seed=fit.seed, earlier=earlier, journal=journal)

    def is_answered_by(self, fit: Fit) -> bool:
        """Whether the fit is the end of the run that this call asks for."""
        state = fit.state
        return (
            state is not None
            and state.is_finished
            and (state.ess, state.monitor) == (self.ess, list(self.request.monitored))
            and self.request.draws in (None, fit.dataset.sizes["draw"])
        )

    def checked_state(self, fit: Any, needer: str) -> SamplerState:
        if not isinstance(fit, Fit):
            raise ModelError(f"{needer} takes a Fit, from bd.fit or bd.load(path); got {type(fit).__name__}.")
        require_same_model(self.model, fit, needer)
        state, sizes = fit.state, fit.dataset.sizes
        if state is None or (sizes["chain"], sizes["draw"]) != (len(state.keys), state.sweeps // state.thin):
            raise ModelError(
                f"{needer} cannot continue a fit that was relabelled, thinned or cut. Resume the original fit, and "
                "then relabel or thin the result."
            )
        return state

    def conflict(self, fit: Fit, state: SamplerState, names: frozenset[str]) -> str | None:
        """In words, the first of these arguments that differs from the fit's."""
        request = self.request
        pairs: dict[str, tuple[Any, Any]] = {
            "seed": (fit.seed if self.seed is None else self.seed, fit.seed),
            "chains": (request.chains, len(state.keys)),
            "thin": (request.thin, state.thin // fit.thinned_for_memory),
            "keep": (sorted(request.stored), sorted(fit)),
            "warmup": (request.warmup, fit.warmup if request.warmup == fit.warmup else state.warmup),
            "init": (_listed(self.init), _listed(state.init)),
            "kernels": (self.described_kernels, state.kernels),
        }
        for name, (now, before) in pairs.items():
            if name in names and now != before:
                return f"{name}= is {now!r:.200} in this call and was {before!r:.200} before"
        return None


def _listed(values: Arrays) -> dict[str, Any]:
    return {name: np.asarray(value).tolist() for name, value in values.items()}


def _rebuilt(described: list[list[Any]]) -> dict[Any, Any]:
    kernels = {}
    for sites, kind, scale in described:
        if kind not in _WITHOUT_FUNCTIONS:
            raise ModelError(
                f"The fit used your own {kind} kernel for {sites}, and such kernels are not stored with a fit. Give "
                "the same kernels= again, or kernels={} to continue with the automatic choice of samplers."
            )
        kernels[tuple(sites)] = _WITHOUT_FUNCTIONS[kind](*([] if scale is None else [scale]))
    return kernels


class Checkpoint:
    """The file that a run keeps up to date, and goes on from when it is started again.

    Only the first machine touches the file. Without a path, nothing is saved.
    """

    def __init__(self, path: PathName | None, machines: Machines) -> None:
        self._path, self._machines = None if path is None else as_path(path), machines
        self._due, self._opened = 0.0, time.perf_counter()

    @property
    def is_kept(self) -> bool:
        return self._path is not None

    def continued(self, call: Call) -> Call:
        """The call, going on from the file if it is there."""
        try:
            saved = self._read()
            return call if saved is None else _joined(call, saved)
        except ModelError as error:
            raise ModelError(f"{error} The file is unchanged. For a new run, give checkpoint= another path.") from None

    def _read(self) -> Fit | None:
        if (path := self._path) is None:
            return None
        from bayesdsl.results import storage  # HDF5 is imported only for those who save

        def exists() -> bool:
            refuse_if_unwritable(path)
            return path.exists()

        def contents() -> bytes:
            if not exists():
                return b""
            with storage.opened(path) as file:
                return file.read() or b"empty"

        if self._machines.count == 1 and exists() and path.stat().st_size:  # without a second copy of the draws
            with storage.opened(path) as file:
                saved, is_checkpoint = storage.read(file, path)
        elif data := self._machines.from_first(contents):
            saved, is_checkpoint = storage.read(io.BytesIO(data), path)
        else:
            return None
        if not is_checkpoint or not isinstance(saved, Fit):
            raise ModelError(
                f"'{path}' holds saved draws, not a checkpoint. To add draws to a saved fit, use resume=bd.load(path)."
            )
        return saved

    def save_if_due(self, snapshot: Callable[[], Fit], *, is_warm: bool = True) -> None:
        """A short warm-up is not worth saving."""
        began, due = time.perf_counter(), self._due if is_warm else max(self._due, self._opened + SECONDS_APART)
        if self._path is not None and self._machines.agreed(began >= due):
            self.save(snapshot())
            ended = time.perf_counter()
            self._due = ended + max(SECONDS_APART, (ended - began) / _LARGEST_SHARE)

    def save(self, fit: Fit) -> None:
        if self._path is None or self._machines.index:
            return
        from bayesdsl.results import storage

        try:
            with ThreadPoolExecutor(1) as writer:  # out of the reach of Ctrl-C, which HDF5 might swallow
                writer.submit(storage.save, fit, self._path, is_checkpoint=True).result()
        except ModelError as error:  # a full disk must not cost the draws in memory
            warn([f"Sampling continues, but the checkpoint is out of date because a save failed. {error}"], UserWarning)


def _joined(call: Call, saved: Fit) -> Call:
    state, length = call.checked_state(saved, "checkpoint="), saved.dataset.sizes["draw"]
    if conflict := call.conflict(saved, state, call.stated | _MUST_MATCH):
        raise ModelError(f"The checkpoint belongs to a run with other settings: {conflict}.")
    if call.request.draws is not None and call.request.draws < length:
        raise ModelError(
            f"The checkpoint already holds {length:,} draws per chain, but draws= asks for only {call.request.draws:,}."
        )
    if (resumed := call.earlier) is None:
        return call.after(saved)
    every = max(saved.thinned_for_memory // resumed.thinned_for_memory, 1)
    dropped = max(saved.warmup - resumed.warmup, 0) // (state.thin // every)  # as burn-in, since it was resumed
    for name in saved:
        kept = as_held(resumed[name]).held[:, dropped + every - 1 :: every][:, :length]
        own = as_held(saved[name]).held[:, : kept.shape[1]]
        own, kept = (without_data(call.model.statements, name, each) for each in (own, kept))
        if not np.array_equal(own, kept, equal_nan=own.dtype.kind == "f"):
            raise ModelError("The checkpoint and the fit in resume= come from different runs.")
    return call.after(saved) if dropped + every * (length + 1) > resumed.dataset.sizes["draw"] else call
