"""What all pictures share: the figure, its colours, and users' text as plain text."""

import io
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import Formatter, LogLocator, MaxNLocator

from bayesdsl.results.display import rounded

INK, GREY, SILVER, FAINT = "#22272e", "#6b7480", "#cbd0d7", "#e3e6ea"
BLUE, MID_BLUE, PALE_BLUE, ORANGE = "#1f5c99", "#8db4da", "#d3e2f1", "#d55e00"
SERIES = (BLUE, "#e69f00", "#009e73", "#cc79a7", "#56b4e9", ORANGE, "#7b5ea7", GREY)  # safe for the colour-blind
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_MOST_NAMED = 30


class _Picture(Figure):
    """A figure that pyplot does not hold, so it needs no display and is freed like any other object."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()

    def show(self, warn: bool = True) -> None:
        """Open it in a window, as `plt.show()` does with pyplot's own figures."""
        import matplotlib.pyplot as plt

        adopt: Any = lambda **_: self  # noqa: E731
        plt.figure(FigureClass=adopt)
        plt.show()
        if not plt.isinteractive():
            plt.close(self)


class _InFull(Formatter):
    """Each tick as its whole value: Matplotlib's common factor or offset would sit on the title."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        assert self.axis is not None
        low, high = self.axis.get_view_interval()
        resolution = abs(high - low) / 10_000
        text = rounded(x, resolution) if abs(x) > resolution else "0"
        commas = "," if max(abs(low), abs(high)) >= 10_000 else ""  # a year has none
        return self.fix_minus(f"{float(text):{commas}.15g}" if abs(x) < 1e9 else text)


def in_full(axis: Axis) -> None:
    axis.set_major_formatter(_InFull())


def panels(
    count: int = 1, columns: int = 1, size: tuple[float, float] = (6.4, 4), **grid: Any
) -> tuple[Figure, list[Axes]]:
    """`count` axes, each about `size` inches, in reading order."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = _Picture(
        figsize=(size[0] * columns, size[1] * rows + 0.3), dpi=110, layout="constrained", facecolor="white"
    )
    axes = list(figure.subplots(rows, columns, squeeze=False, subplot_kw={"facecolor": "white"}, **grid).flat)
    for unused in axes[count:]:
        unused.remove()
    for ax in axes[:count]:
        ax.grid(False)
        in_full(ax.yaxis)
        ax.set_axisbelow(True)
        ax.spines[["top", "right"]].set_visible(False)
        ax.spines[["left", "bottom"]].set_color(GREY)
        ax.tick_params(color=GREY, labelcolor=INK, labelsize=8.5, length=3)
    return figure, axes[:count]


def short(label: object, most: int = 32) -> str:
    """One line. The middle goes first, as labels tend to differ at an end."""
    text = " ".join(str(label).split())
    text = "".join(each if each.isprintable() else "\N{REPLACEMENT CHARACTER}" for each in text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[most // 2 + 1 - most :]}"


def entry(label: object) -> str:
    """A user's label for a legend, which would hide "_a"."""
    return f" {short(label)}"


def looks() -> Iterator[dict[str, Any]]:
    """A colour and a dash for each of several curves."""
    pairs = itertools.product(("-", "--", ":"), SERIES)
    return ({"ls": dashes, "color": colour} for dashes, colour in itertools.cycle(pairs))


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def title(ax: Axes, name: object, remark: str = "", most: int = 32) -> None:
    """The name in bold, with the remark on a line of its own beneath."""
    pad = 6 + 11 * len(remark.splitlines())
    ax.set_title(short(name, most), loc="left", size=10.5, weight="bold", color=INK, pad=pad, **PLAIN)
    if remark:
        note(ax, remark, (0, 1), (0, 5), xycoords="axes fraction")


def note(ax: Axes, text: str, at: tuple[float, float], offset: tuple[float, float], **look: Any) -> None:
    """Small text, at an offset in points."""
    look = {"size": 8.5, "color": GREY, **PLAIN, **look}
    ax.annotate(text, at, offset, textcoords="offset points", **look)


def whole_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def log_axis(ax: Axes, low: float, high: float) -> None:
    """With ticks such as 0.5, 1 and 2, in place of powers of ten."""
    ax.set_xscale("log")
    ax.minorticks_off()
    decades = math.log10(high) - math.log10(low)
    steps = (1.0, 2.0, 5.0) if decades < 2.5 else (1.0,)
    ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]) if decades < 0.8 else LogLocator(subs=steps))
    ax.xaxis.set_major_formatter(lambda x, _: f"{x:,g}")


def name_axes(ax: Axes, x: object = "", y: object = "") -> None:
    ax.set_xlabel(short(x, 70), size=9.5, color=INK, **PLAIN)
    ax.set_ylabel(short(y, 44), size=9.5, color=INK, **PLAIN)


def name_rows(ax: Axes, rows: Iterable[int], labels: Iterable[object], size: float = 9) -> None:
    ax.set_yticks(list(rows), [short(label) for label in labels], size=size, **PLAIN)
    ax.tick_params(axis="y", length=0, pad=7)
    ax.spines["left"].set_visible(False)
    ax.grid(axis="x", color=FAINT)


def name_columns(ax: Axes, labels: Sequence[object]) -> None:
    """At 0, 1, 2 and so on along the horizontal axis. They are turned if they would not fit side by side."""
    named = np.unique(np.linspace(0, len(labels) - 1, _MOST_NAMED).astype(int))
    texts = [short(labels[k], 20) for k in named]
    inches = ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi
    turn: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    is_crowded = (1 + max(map(len, texts))) * len(texts) > 16 * inches
    ax.set_xticks(
        named, texts, **(({"rotation": 90} if len(texts) > 4 * inches else turn) if is_crowded else {}), **PLAIN
    )
    ax.set_xlim(-0.6, len(labels) - 0.4)


def footnote(figure: Figure, text: str) -> None:
    if text:
        figure.supxlabel(text, size=8.5, color=GREY, **PLAIN)


def legend(owner: Figure | Axes, entries: dict[str, Any] | None = None) -> None:
    """For a figure, one for all its panels, beneath them, where it hides nothing."""
    look: dict[str, Any] = {"frameon": False, "fontsize": 8.5, "labelcolor": INK, "loc": "best"}
    if isinstance(owner, Figure):
        found = (zip(*ax.get_legend_handles_labels(), strict=True) for ax in owner.axes)
        entries = entries or {label: handle for pairs in found for handle, label in pairs}
        inches, room = [0.6 + 0.065 * len(label) for label in entries] or [1.0], owner.get_figwidth()
        columns = len(inches) if sum(inches) < room else max(1, int(room / max(inches)))
        owner.set_figheight(owner.get_figheight() + 0.19 * (math.ceil(len(inches) / columns) - 1))
        look |= {"loc": "outside lower center", "ncols": columns}
    for text in owner.legend(list((entries or {}).values()), list(entries or {}), **look).get_texts():
        text.set(text=text.get_text().strip(), **PLAIN)
