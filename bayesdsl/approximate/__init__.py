"""Modes, the Laplace approximation and importance sampling."""
