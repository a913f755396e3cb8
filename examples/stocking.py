"""How many cakes should a new stall order each day for the season, and what is another trial week worth first?

The figures are made up. This writes stocking.png to the current folder.
"""

from scipy import stats

import bayesdsl as bd
from bayesdsl import dist

PRICE, COST, DAYS = 5, 2, 100  # what is left at night is thrown away


@bd.model
def trial(days, demand=None):
    rate = bd.sample("rate", dist.Gamma(2, 0.1))
    bd.observe("demand", dist.Poisson(days * rate), demand)


def loss(draw, order):
    """The season's cost less its expected takings. A day sells what is asked for, or else the whole order."""
    rate = draw["rate"]
    sold = rate * stats.poisson.cdf(order - 2, rate) + order * stats.poisson.sf(order - 1, rate)
    return DAYS * (COST * order - PRICE * sold)


fit = bd.fit(trial(3, 52), seed=0, ess=4000)  # 52 cakes were asked for in three trial days
orders = list(range(13, 25))
choice = bd.decide(fit, loss, orders)
week = bd.value_of_sample(trial(7), fit, loss, orders, seed=0)
print(choice, end="\n\n")
print("Seven more trial days, before the order is fixed:", week, sep="\n")
bd.plot.decision(choice).savefig("stocking.png")
