"""The progress bar. It is plain text, so it shows in a notebook without widgets too."""

import sys
from typing import Literal

from tqdm import tqdm

from bayesdsl.errors import ModelError


class Progress:
    def __init__(self, wanted: bool | Literal["auto"], *, is_silent: bool = False, unit: str = "sweeps") -> None:
        if wanted not in ("auto", True, False):
            raise ModelError(f"progress must be 'auto', True or False; got {wanted!r}.")
        in_notebook = "ipykernel" in sys.modules and type(sys.stdout).__module__.startswith("ipykernel")
        stream = sys.stdout if in_notebook else sys.stderr
        shown = wanted is True or (wanted == "auto" and (in_notebook or (stream is not None and stream.isatty())))
        layout = "{desc:<9} {percentage:3.0f}%|{bar}| {n:,}/{total:,} " + unit + " [{elapsed}]{postfix}"
        self._bar = (
            tqdm(total=1, desc="compiling", file=stream, bar_format=layout, dynamic_ncols=True)
            if shown and not is_silent
            else None
        )

    def expect(self, stage: str, sweeps: int, note: str = "") -> None:
        """Announce this many more sweeps."""
        if self._bar is not None:
            if stage != self._bar.desc:
                self._bar.n = self._bar.last_print_n = 0
            self._bar.total, self._bar.desc = max(self._bar.n + sweeps, 1), stage
            self._bar.set_postfix_str(note)

    def advance(self, sweeps: int) -> None:
        if self._bar is not None:
            self._bar.update(sweeps)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
