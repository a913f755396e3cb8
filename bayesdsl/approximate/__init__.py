"""Modes, the Laplace approximation and importance sampling."""

__all__: list[str] = []
