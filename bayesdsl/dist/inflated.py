"""Zero inflation of any scalar distribution."""

from typing import Any

import numpyro.distributions as nd

from bayesdsl.dist.densities import real, side_by_side
from bayesdsl.dist.supports import with_zero
from bayesdsl.numerics.arrays import Array


def ZeroInflatedDistribution(
    base_dist: nd.Distribution, *, gate: Array = None, gate_logits: Array = None, validate_args: Any = None
) -> nd.Distribution:
    """Zero with probability `gate`, and otherwise a draw from `base_dist`. Unlike NumPyro's, that may be continuous."""
    if base_dist.is_discrete or (gate is None) == (gate_logits is None):
        return nd.ZeroInflatedDistribution(base_dist, gate=gate, gate_logits=gate_logits, validate_args=validate_args)
    if gate is None:
        label = nd.CategoricalLogits(side_by_side(real(gate_logits), 0.0))
    else:
        label = nd.CategoricalProbs(side_by_side(real(gate), 1 - real(gate)))
    return nd.MixtureGeneral(label, [nd.Delta(0.0), base_dist], support=with_zero(base_dist))
