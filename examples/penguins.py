"""How heavy is a penguin with flippers of this length, and which scale should go into the field?

The data are Dr. Kristen Gorman's, from Palmer Station, Antarctica: see data/README.md.
This writes penguins.nc and two pictures to the current folder.
"""

from pathlib import Path

import pandas as pd

import bayesdsl as bd
from bayesdsl import dist

birds = pd.read_csv(Path(__file__).parent / "data" / "penguins.csv")
birds = birds.dropna(subset="flipper_length_mm")  # two were not measured at all
birds["male"] = birds["sex"].map({"female": 0, "male": 1})  # unknown for nine more, which stay
birds["kg"] = birds["body_mass_g"] / 1000


@bd.model
def penguins(birds, kg=None):
    species = bd.index("species", birds["species"])
    male = bd.observe("male", dist.Bernoulli(0.5), birds["male"], missing="impute")
    base = bd.sample("base", dist.Normal(4, 5), dims="species")  # a female with flippers of 200 mm
    per_cm = bd.sample("per_cm", dist.Normal(0, 2))
    if_male = bd.sample("if_male", dist.Normal(0, 2))
    sd = bd.sample("sd", dist.HalfNormal(1))
    mean = base[species] + per_cm * (birds["flipper_length_mm"] - 200) / 10 + if_male * male
    bd.observe("kg", dist.Normal(mean, sd), kg)


bd.fit(penguins(birds, birds["kg"]), seed=0).save("penguins.nc")
fit = bd.load("penguins.nc")  # another day, perhaps
print(fit, fit.summary().round(3).to_string(), sep="\n\n", end="\n\n")

# Does the model predict birds like those that were seen?
again = bd.predict(penguins(birds), fit, seed=0)
check = bd.plot.predictive(again, fit, "kg", x=birds["flipper_length_mm"], by=birds["species"])
check.savefig("penguins_check.png")

# Two birds that got away before they were weighed.
escaped = pd.DataFrame({"species": ["Gentoo", "Adelie"], "male": [1, 0], "flipper_length_mm": [225, 185]})
weights = bd.predict(penguins(escaped), fit, seed=0)["kg"]
print(bd.hpd(weights), end="\n\n")


def cost(draw, capacity):
    """In a season like these, with made-up prices: 40 for each kg of capacity, and 10 for each bird that exceeds it."""
    return 40 * capacity + 10 * (draw["kg"] > capacity).sum()


choice = bd.decide(again, cost, {"5.5 kg scale": 5.5, "6 kg scale": 6, "6.5 kg scale": 6.5, "7 kg scale": 7})
print(choice)
bd.plot.decision(choice).savefig("penguins_decision.png")
