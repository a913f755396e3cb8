"""The score, Fisher information and what follows from them."""

from bayesdsl.information.fisher import cramer_rao, fisher_information, score
from bayesdsl.information.normality import normality_gap

__all__ = ["cramer_rao", "fisher_information", "normality_gap", "score"]
