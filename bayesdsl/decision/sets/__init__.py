"""Regions beyond those of one scalar's draws."""

__all__: list[str] = []
