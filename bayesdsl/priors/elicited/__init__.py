"""Elicited priors."""

__all__: list[str] = []
