"""What a further study is worth."""

from bayesdsl.studies.samples.value import value_of_sample

__all__ = ["value_of_sample"]
