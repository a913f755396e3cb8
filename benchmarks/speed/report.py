"""The results as Markdown tables, and the figures behind them as JSON."""

import dataclasses
import json
import os
from collections.abc import Iterable

from benchmarks.speed import machine
from benchmarks.speed.cases import OURS, PEER_WARMUP, TITLES
from benchmarks.speed.comparison import DEFAULT_FIT, Comparison, Settings
from benchmarks.speed.measures import ENOUGH_ESS, FALSE_ALARM


def as_markdown(comparisons: list[Comparison], settings: Settings) -> str:
    engines = [OURS, *(peer for peer in TITLES if peer in _peers(comparisons))]
    sections = [
        "# Speed",
        f"Draws were scaled by {settings.scale:g}, so this is not the standard run." if settings.scale != 1 else "",
        "## Effective draws a second",
        table(
            ["Model", *(TITLES[engine] for engine in engines), "Ratio to best peer", "Target", "Posteriors"],
            (_speed_row(each, engines) for each in comparisons),
        ),
    ]
    if settings.first_answer:
        header = ["Model", TITLES[OURS], "Best peer", "Its seconds", "Problems reported by the fit"]
        sections += ["## Seconds to a first answer", table(header, map(_first_answer_row, comparisons))]
    sections += [
        "## Models",
        table(["Model", "Kind", "Data", "Draws"], map(_model_row, comparisons)),
        "## Method",
        _method(comparisons, settings),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def as_json(comparisons: list[Comparison], settings: Settings) -> str:
    models = []
    for each in comparisons:
        rates = {engine: speed.rate for engine, speed in each.speeds.items()}
        derived = {"rates": rates, "best_peer": each.best_peer, "ratio": each.ratio, "sound": each.is_sound}
        models.append(dataclasses.asdict(each) | derived)
    record = {
        "processor": machine.processor(),
        "versions": machine.versions(_peers(comparisons)),
        "scale": settings.scale,
        "seed": settings.seed,
        "models": models,
    }
    return json.dumps(record, indent=2) + "\n"


def figure(value: float) -> str:
    """No more digits than a noisy timing deserves."""
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def _peers(comparisons: list[Comparison]) -> set[str]:
    return {engine for each in comparisons for engine in (*each.speeds, *each.failures)} - {OURS, DEFAULT_FIT}


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _speed_row(found: Comparison, engines: list[str]) -> list[str]:
    rates = found.failures | {engine: figure(speed.rate) for engine, speed in found.speeds.items()}
    ratio = "-" if found.ratio is None else f"**{figure(found.ratio)}**"
    target = "-" if found.target is None else f"{found.target:g}" + ", missed" * found.misses_target
    return [found.model, *(rates.get(engine, "-") for engine in engines), ratio, target, _verdict(found)]


def _verdict(found: Comparison) -> str:
    if not found.agreements:
        return "not compared"
    disputes = [
        f"**DISAGREE** with {TITLES[peer]} on `{each.scalar}` (z = {each.z:.1f})"
        for peer, each in found.agreements.items()
        if not each.holds
    ]
    return "; ".join(disputes) or f"agree (largest z = {max(each.z for each in found.agreements.values()):.1f})"


def _first_answer_row(found: Comparison) -> list[str]:
    ours, peer = found.first_answer, found.best_peer
    return [
        found.model,
        f"{sum(ours.seconds.values()):.1f}" if ours else found.failures[DEFAULT_FIT],
        TITLES[peer] if peer else "-",
        f"{found.speeds[peer].seconds_to_enough:.1f}" if peer else "-",
        str(len(ours.problems)) if ours else "-",
    ]


def _model_row(found: Comparison) -> list[str]:
    draws = "; ".join(f"{TITLES[engine]} {speed.draws:,}" for engine, speed in found.speeds.items())
    return [found.model, found.about, found.data, draws]


def _method(comparisons: list[Comparison], settings: Settings) -> str:
    pinned = "pinned to one core" if hasattr(os, "sched_setaffinity") else "not pinned, as this system cannot do so"
    warmups = ", ".join(f"{TITLES[peer]} {steps}" for peer, steps in PEER_WARMUP.items())
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions(_peers(comparisons)).items())
    points = [
        "The measure is the least effective sample size (ESS) over every stored scalar, divided by the seconds of "
        "warm-up and sampling. Tracing and compilation are counted apart. One function gives every engine's ESS: that "
        "of the mean, from a split chain.",
        f"Each figure is one run of one chain in float64 (seed {settings.seed}), in a new process that is {pinned}, "
        f"with a limit of {settings.time_limit:g} s. Machines are noisy, so compare only figures from one table.",
        f"bayesdsl chooses its own kernels and warm-up. The peers' steps of warm-up are: {warmups}.",
        "In the suite, bayesdsl gets the textbook's model and each peer the form that its own users would write: the "
        "mixture's labels and NumPyro's change point are summed out, and NUTS has a dense or low-rank mass matrix on "
        "diamonds and wells. In the other models, bayesdsl and NumPyro's default NUTS run the same NumPyro function. "
        "A dash marks a peer that was not run.",
        "bayesdsl's first answer is `bd.fit` with only a seed, in a new process, with binding, compilation and "
        "diagnostics. A peer's is its compilation, its warm-up, and the time to reach an ESS of "
        f"{ENOUGH_ESS:,} at the rate at which it sampled. Neither counts imports. JAX has no compilation cache here; "
        "PyMC and nutpie keep theirs, so they compile faster after their first run on a machine.",
        "Posteriors agree when each mean that both engines store is within Monte Carlo error. z is the difference in "
        "standard errors, and its limit grows with the number of scalars, so that two sound, well-mixed runs fail "
        f"once in {1 / FALSE_ALARM:,.0f} times.",
        f"Processor: {machine.processor()}. Versions: {versions}.",
    ]
    return "\n".join(f"- {point}" for point in points)
