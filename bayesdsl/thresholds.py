"""The figures on which the choice of a sampler turns, each with its reason.

None of them bears on whether the draws are right. Work is in the counted operations of `graph.evaluate.work`.
"""

# Discrete sites

FEW_STATES = 16
"""Scoring this many values always costs less than a slice, and so few states of a tied set are always drawn jointly."""
MOST_JOINT_STATES = 4096
"""Beyond this, tied discrete elements go one at a time, however cheap their density."""
CHEAP_ENUMERATION = 3e5
"""The work up to which more values than `FEW_STATES` are still scored, for a vector or a tied set."""
MOST_ENUMERATION_WORK = 5e7
"""The same for a lone scalar. It is larger, since a change point often has modes that a slice would not cross."""
MOST_COLOURS = 8
"""Each colour is one more pass over the data, so with more the elements go one at a time. A map needs about five."""

# Gaussian blocks

LARGEST_SHARED_SITE = 30
"""Among crossed factors, a site up to this size is drawn with each of them, at the cost of a dense core so large."""
MOST_HYPERPARAMETERS = 8
"""Sites are summed out only for so few scalars, since each evaluation of the marginal may need a factorisation."""
LARGEST_ROTATED_TO_SUM_OUT = 25
"""A larger block with a diagonal precision is so cheap to draw that summing it out would treble the sweep."""
CHEAP_MARGINAL = 2e4
"""The work below which one scale takes a slice, with its five or six evaluations, and not Metropolis, with two."""
LONG_CHAIN = 25
"""A longer Gaussian chain under another likelihood gets the auxiliary gradient sampler; a shorter one fits a block."""

# Independent elements

MANY_ELEMENTS = 25
"""More independent elements than this are quicker in parallel than in a block with their neighbours."""
MANY_MOVED_ELEMENTS = 12
"""The same where another step moves their conditional, so that a fitted block would be accepted less."""
FEWEST_POOLED_ELEMENTS = 6
"""The same under a hyperprior: a slice follows a moving scale, and a tuned block does not."""
COSTLY_ELEMENT = 80
"""The work of one element's density past which two Metropolis evaluations beat the ten of a parallel slice."""
FEWEST_EFFECTS_TO_MOVE = 4
"""Fewer effects do not pin their neighbours down enough to pay for a joint move."""
MOST_RIDGES = 4
"""Each predictor that is constant within groups adds a slice to the sweep, so only the first few get one."""

# Blocks of continuous sites

LARGEST_FITTED_BLOCK = 80
"""An independent proposal from a fitted distribution is accepted too rarely in more dimensions; NUTS takes over."""
LARGEST_MOVED_BLOCK = 25
"""The same where other steps move the block's conditional away from the fit."""
LARGEST_SHIFTED_BLOCK = 25
"""Up to this size, a block whose conditional leaps with a discrete site takes slices. Beyond it they cost too much."""
LARGEST_ROUGH_BLOCK = 25
"""Where gradients mislead, Metropolis on a block up to this size follows the slices, to move along correlations."""
LARGEST_DENSE_METRIC = 150
"""A larger covariance cannot be learnt in one warm-up, and its product would cost more than most gradients."""
