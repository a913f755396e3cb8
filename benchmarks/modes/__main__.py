"""Count the default fits of multimodal and badly scaled models that are right, flagged and silently wrong.

A fit is flagged if it reports a problem other than label switching, or is refused. NumPyro runs 4 chains of 1,000
warm-up steps and 1,000 draws in float64, and is flagged by an R-hat above 1.01, a bulk ESS below 400, or more than 5
divergences.

Any other fit is right if each checked quantity is within 5 Monte Carlo errors, at an ESS of 400, of its value by
quadrature. For a mean, that is a quarter of the posterior sd. The probability p of a mode is compared as
2 arcsin(sqrt(p)), whose error does not depend on p. So 50% admits 38% to 62%, and 5% admits 1% to 12%.

The seconds are the median CPU time of a fit, so they leave out any compilation that later seeds reuse. The misses of
each silently wrong fit go to standard error.
"""

import argparse
import sys
import time
from collections import Counter

import jax
import numpy as np

from benchmarks.modes.engines import ENGINES
from benchmarks.modes.judging import SILENTLY_WRONG, VERDICTS
from benchmarks.modes.models import CASES


def _print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _tally(case, truth, run, seeds):
    counts, seconds = Counter(), []
    for seed in range(seeds):
        began = time.process_time()
        draws, is_flagged = run(seed)
        seconds.append(time.process_time() - began)
        verdict = case.verdict(draws, is_flagged, truth)
        counts[verdict] += 1
        if verdict == SILENTLY_WRONG:
            for name, found in case.misses(draws, truth).items():
                print(f"Seed {seed}: '{name}' has the mean {found:.5g}, not {truth[name][0]:.5g}", file=sys.stderr)
    return counts, np.median(seconds)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--engines", type=lambda text: text.split(","), default=list(ENGINES), help=",".join(ENGINES))
    options = parser.parse_args(arguments)
    if unknown := (set(options.models) - set(CASES)) | (set(options.engines) - set(ENGINES)):
        parser.error(f"no such model or engine: {', '.join(sorted(unknown))}")
    if options.seeds < 1:
        parser.error("--seeds must be 1 or more")

    print("| Model | Engine | Right | Flagged | Silently wrong | CPU seconds |\n" + "|---" * 6 + "|", flush=True)
    overall = {engine: Counter() for engine in options.engines}
    for name in options.models:
        case = CASES[name]()
        truth = case.truth()
        for engine in options.engines:
            counts, seconds = _tally(case, truth, ENGINES[engine](case), options.seeds)
            overall[engine] += counts
            _print_row(name, engine, *(counts[verdict] for verdict in VERDICTS), f"{seconds:.1f}")
        jax.clear_caches()
    for engine, counts in overall.items():
        _print_row("**All**", engine, *(f"{counts[verdict] / counts.total():.1%}" for verdict in VERDICTS), "-")


if __name__ == "__main__":
    main()
