"""The results as Markdown."""

from pathlib import Path

from benchmarks.speed.comparison import Comparison, Settings


def write_results(comparisons: list[Comparison], settings: Settings, folder: Path) -> str:
    return "\n".join(
        f"{each.model}: ratio {each.ratio}, target {each.target}, {each.agreements}" for each in comparisons
    )
