"""Choices among actions, the value of information, and tests."""

from bayesdsl.decision.choices.deciding import Decision, decide
from bayesdsl.decision.choices.distances import DistanceTest, distance_test
from bayesdsl.decision.choices.hypotheses import Hypothesis, hypothesis
from bayesdsl.decision.choices.information import InformationValue, value_of_information

__all__ = [
    "Decision",
    "DistanceTest",
    "Hypothesis",
    "InformationValue",
    "decide",
    "distance_test",
    "hypothesis",
    "value_of_information",
]
