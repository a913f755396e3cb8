"""Judging decision rules: their risk, and the minimax one."""

__all__: list[str] = []
