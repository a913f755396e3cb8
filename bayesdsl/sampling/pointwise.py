"""`log_likelihood`: the term of each observation in each draw."""


def log_likelihood() -> None:
    raise NotImplementedError
