"""A chain that is trapped far below the others in warm-up starts again from one of them.

It must lag both in how well it fits the data and in the mass around it. A chain in the neck of a funnel has a far
higher density than the others, and one on a wide plateau a far worse fit, and neither shows that anything is wrong.
"""

from collections.abc import Callable

import numpy as np

from bayesdsl import thresholds
from bayesdsl.graph.evaluate import Values, evaluate_on_host
from bayesdsl.kernels.protocol import of_chains
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.program.program import Program
from bayesdsl.results.nested_rhat import start_count
from bayesdsl.sampling.chains import Chains

_LOOKS, _SWEEPS_A_LOOK = 8, 8


def restart_laggards(chains: Chains, program: Program, run: Callable[[int], object], *, trusts_one: bool) -> None:
    """`run` makes some sweeps. Unless it `trusts_one`, two chains must have found the best place on their own.

    Many chains are judged, and moved, by the groups that share a start.
    """
    count = start_count(chains.count)
    margin = thresholds.LAG + thresholds.LAG_BY_CHANCE * program.size(program.sites) ** 0.5
    if count < 2 or not chains.machines.agreed(bool(np.ptp(_log_densities(program, chains.values(count))[0]) > margin)):
        return
    looks = []
    for _ in range(_LOOKS):
        run(_SWEEPS_A_LOOK)
        looks.append(chains.values(count))
    fit, joint = np.median([_log_densities(program, each) for each in looks], axis=0)
    continuous = [name for name in program.sites if not program.is_discrete(name)]
    spreads = [np.std([each[name].reshape(count, -1) for each in looks], axis=0) for name in continuous]
    log_spreads = np.log(np.hstack([np.ones((count, 1)), *spreads]))
    mass = joint + log_spreads[:, np.isfinite(log_spreads).all(axis=0)].sum(axis=1)
    is_ahead = (fit[:, None] > fit + margin) & (mass[:, None] > mass + margin)
    lags = np.array(chains.machines.agreed(is_ahead.any(axis=0).tolist()))
    if lags.any() and (trusts_one or (~lags).sum() > 1):
        source = np.where(lags, np.resize(np.flatnonzero(~lags), count), np.arange(count))
        numbers = np.arange(chains.count)
        donors = numbers - numbers % count + source[numbers % count]
        donors = np.where(donors < chains.count, donors, source[numbers % count])
        values, chains.states = of_chains((chains.values(), chains.states), donors)
        chains.move_to(values)


def _log_densities(program: Program, chains: Values) -> HostArray:
    """The log likelihood and the joint log density of each chain, as two rows."""
    factors, count = program.factors.values(), len(next(iter(chains.values())))
    terms = [evaluate_on_host([factor.terms for factor in factors], of_chains(chains, k)) for k in range(count)]
    sums = np.nan_to_num([[each.sum() for each in of_chain] for of_chain in terms], nan=-np.inf)
    return np.array([sums[:, [factor.role != "prior" for factor in factors]].sum(axis=1), sums.sum(axis=1)])
