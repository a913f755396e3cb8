"""Evidence, Bayes factors and the choice among models."""
