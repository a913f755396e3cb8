"""Files of an earlier format version, brought up to date as they are read.

Version 1 kept problems and steps only as sentences. This is the one place that reads a kind from such words. They are
the words of the releases that wrote version 1, so the tables here never change.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

_PROBLEMS = {
    r"The run is unfinished": "unfinished",
    r"The run was interrupted": "interrupted",
    r"The run stopped at max_time": "max_time",
    r"The run is too short to show": "short_warmup",
    r"\d+ draws a chain are too few": "too_few_draws",
    r"Label switching: .* by=.(?P<sites>.*).\)\.$": "label_switching",
    r"The chains disagree: (nested )?R-hat is above 1\.01 for (?P<sites>.*?(\)|more))\. ": "r_hat",
    r"The effective sample size \(ESS\) is below [\d,]+ for (?P<sites>.*?(\)|more))\. ": "ess",
    r"The chains have not forgotten their starts: in (?P<sites>.*), some or all are still": "start_dependence",
    r"The chains have not forgotten their starts: (?P<sites>.*) still drifts": "drift",
    r"The first [\d,]+ draws of a chain are still burn-in: (?P<sites>.*) began far": "burn_in",
    r"The step for (?P<sites>.*) never accepted a move": "never_accepted",
    r"(NUTS|Hamiltonian Monte Carlo) diverged in .*? steps for (?P<sites>.*), so it may miss": "divergences",
    r"The posterior of (?P<sites>.*) goes nearer to an end": "underflow",
    r"The posterior runs into the truncation of '(?P<sites>.*)': its last": "truncation",
    r"(?P<sites>.*) never moved in at least one chain": "stuck",
    r"(?P<sites>.*) never moved, yet other values": "frozen",
    r"(?P<sites>.*) has draws that are NaN or infinite": "not_finite",
}
_STEPS = {
    r"exact joint Gaussian draw": "gaussian",
    r"exact draw of each of [\d,]+ switches": "spike_slab",
    r"exact \S+ draw from the prior": "prior",
    r"exact ": "conjugate",
    r"forward filtering": "forward_backward",
    r"(joint )?enumeration": "enumeration",
    r"slice by element, then Metropolis": "metropolis",
    r"(integer )?slice": "slice",
    r"Metropolis on [\d,]+, from its Gaussian prior": "latent_gaussian",
    r"(random-walk )?Metropolis on ": "metropolis",
    r"Metropolis \(a fitted proposal": "elementwise_metropolis",
    r"random-walk Metropolis": "random_walk",
    r"(independence )?Metropolis from your proposal": "user_metropolis",
    r"your Gibbs step": "user_gibbs",
    r"NUTS": "nuts",
    r"Hamiltonian Monte Carlo": "hmc",
}
"""In both tables, the first pattern that matches the start of a sentence gives its kind."""

_WON_THE_RACE = "in warm-up it gave more effective draws"
_LUMPED = "; its mass beyond the floats is lumped at their end"


def from_version_1(fit: Mapping[str, Any], quantities: Collection[str]) -> dict[str, Any]:
    """The `fit` of a manifest as version 2 has it. `quantities` names those of its draws."""
    steps = [step | {"kind": _matched(_STEPS, step["kernel"])[0]} for step in fit["steps"]]
    names = {*quantities, *(name for step in steps for name in step["sites"])}
    problems = {field: [_problem(each, names) for each in fit[field]] for field in ("problems", "run_problems")}
    if (state := fit["state"]) is not None:
        tuning = {re.sub(r"/(inverse_)?root$", r"/\1cholesky", key): each for key, each in state["tuning"].items()}
        state = state | {"plan": _plan(steps), "tuning": tuning}
    return {**fit, **problems, "steps": steps, "state": state}


def _matched(table: Mapping[str, str], sentence: str) -> tuple[str, str]:
    """Its kind, and the part of it that lists sites."""
    for pattern, kind in table.items():
        if found := re.match(pattern, sentence, re.DOTALL):
            return kind, found.groupdict().get("sites", "")
    return "other", ""


def _problem(message: str, names: Collection[str]) -> dict[str, Any]:
    """A message lists at most four sites, as in `a[2] (1.05), s (1.04), t, u and 3 more`. The others are lost."""
    kind, listing = _matched(_PROBLEMS, message)
    entries = {name: re.search(rf"(^|, ){re.escape(name)}($|[\[,]| \([\di]| and \d)", listing) for name in names}
    places = {name: entry.start() for name, entry in entries.items() if entry}
    return {"kind": kind, "message": message, "sites": sorted(places, key=places.__getitem__)}


def _plan(steps: Sequence[Mapping[str, Any]]) -> str:
    if any(_LUMPED in step["kernel"] for step in steps):
        return "lumped_tails"
    if steps and steps[0]["reason"].startswith(_WON_THE_RACE):
        return "joint_gaussian" if steps[0]["kind"] == "gaussian" else "nuts"
    return "first"
