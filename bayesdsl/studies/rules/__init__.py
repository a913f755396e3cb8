"""Judging decision rules: their risk, the minimax one, and the Rao-Blackwell improvement."""

from bayesdsl.studies.rules.bayes_rule import BayesRule
from bayesdsl.studies.rules.conditioning import rao_blackwell
from bayesdsl.studies.rules.functions import Randomised
from bayesdsl.studies.rules.study import risk
from bayesdsl.studies.rules.worst_case import minimax

__all__ = ["BayesRule", "Randomised", "minimax", "rao_blackwell", "risk"]
