"""If schools differ less than my prior says, what goes wrong with my posteriors?"""

import bayesdsl as bd
from bayesdsl import dist


@bd.model
def schools(typical_spread):
    mean, spread = bd.sample("mean", dist.Normal(0, 5)), bd.sample("spread", dist.HalfNormal(typical_spread))
    bd.observe("score", dist.Normal(bd.sample("effect", dist.Normal(mean, spread), shape=8), 10))


right = bd.calibrate(schools(5), replicates=400, seed=0)
wrong = bd.calibrate(schools(5), truth=schools(2), replicates=400, seed=0)
print(f"When the prior is right: {right}\nWhen it is too wide: {wrong}")
bd.plot.calibration(wrong).savefig("calibration.png")
