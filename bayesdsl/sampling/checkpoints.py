"""The file that a run keeps up to date, and goes on from when it is started again."""

import io
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bayesdsl.errors import ModelError
from bayesdsl.results import storage
from bayesdsl.results.files import PathName, as_path, refuse_if_unwritable
from bayesdsl.results.fit import Fit
from bayesdsl.sampling.call import Call
from bayesdsl.sampling.devices.machines import Machines

SECONDS_APART = 2.0
_LARGEST_SHARE = 0.05  # of the time
_MUST_MATCH = frozenset({"seed", "thin", "keep", "warmup", "init", "kernels"})


class Checkpoint:
    """Only the first machine touches the file. Without a path, nothing is saved."""

    def __init__(self, path: PathName | None, machines: Machines) -> None:
        self._path, self._machines = None if path is None else as_path(path), machines
        self._due = 0.0

    def continued(self, call: Call) -> Call:
        """The call, going on from the file if it is there."""
        try:
            saved = self._read()
            return call if saved is None else _joined(call, saved)
        except ModelError as error:
            raise ModelError(f"{error} Nothing was written; for a new run, give checkpoint= another path.") from None

    def _read(self) -> Fit | None:
        if (path := self._path) is None:
            return None

        def contents() -> bytes:
            refuse_if_unwritable(path)
            if not path.exists():
                return b""
            with storage.opened(path) as file:
                return file.read() or b"empty"

        if not (data := self._machines.from_first(contents)):
            return None
        saved, is_checkpoint = storage.read(io.BytesIO(data), path)
        if not is_checkpoint or not isinstance(saved, Fit):
            raise ModelError(
                f"'{path}' holds saved draws, not a checkpoint. To add to a fit, use resume=bd.load(path)."
            )
        return saved

    def save_if_due(self, snapshot: Callable[[], Fit]) -> None:
        began = time.perf_counter()
        if self._path is not None and self._machines.agreed(began >= self._due):
            self.save(snapshot())
            ended = time.perf_counter()
            self._due = ended + max(SECONDS_APART, (ended - began) / _LARGEST_SHARE)

    def save(self, fit: Fit) -> None:
        if self._path is None or self._machines.index:
            return
        try:
            with ThreadPoolExecutor(1) as writer:  # out of the reach of Ctrl-C, which HDF5 might swallow
                writer.submit(storage.save, fit, self._path, is_checkpoint=True).result()
        except ModelError as error:  # a full disk must not cost the draws in memory
            warnings.warn(f"The checkpoint is out of date, and the run goes on. {error}", stacklevel=1)


def _joined(call: Call, saved: Fit) -> Call:
    state, length = call.checked_state(saved, "checkpoint="), saved.dataset.sizes["draw"]
    if conflict := call.conflict(saved, state, call.stated | _MUST_MATCH):
        raise ModelError(f"The checkpoint is of another run: {conflict}.")
    if call.request.draws is not None and call.request.draws < length:
        raise ModelError(f"The checkpoint holds {length:,} draws a chain, and draws= asks for {call.request.draws:,}.")
    if (resumed := call.earlier) is None:
        return call.after(saved)
    dropped = max(saved.warmup - resumed.warmup, 0) // state.thin  # as burn-in, since it was resumed
    kept = resumed.dataset.isel(draw=slice(dropped, dropped + length))
    shared = kept.sizes["draw"]
    if not all(np.array_equal(saved[name][:, :shared], kept[name], equal_nan=True) for name in saved):
        raise ModelError("The checkpoint is of another run than the fit in resume=.")
    return call.after(saved) if dropped + length >= resumed.dataset.sizes["draw"] else call
