"""Regions beyond those of one scalar's draws."""

from bayesdsl.decision.sets.joint import joint_hpd
from bayesdsl.decision.sets.set_loss import bayes_set

__all__ = ["bayes_set", "joint_hpd"]
