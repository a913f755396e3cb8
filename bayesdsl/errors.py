"""What bayesdsl raises."""


class ModelError(ValueError):
    """A bad model, bad data or an undefined request. The message names the cause and the mend."""


class FitWarning(UserWarning):
    """The draws of a fit cannot be trusted as they stand. Each one is also listed in `Fit.problems`."""
