"""The score, Fisher information and what follows from them."""

__all__: list[str] = []
