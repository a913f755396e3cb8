"""The words that a model is written in, and the binding of a model to its data."""
