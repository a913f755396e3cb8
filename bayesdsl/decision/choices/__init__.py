"""Choices among actions, the value of information, and tests."""

__all__: list[str] = []
