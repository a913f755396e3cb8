"""docs/distributions.md lists every distribution, with its true parameters in their order."""

import inspect
import re
from pathlib import Path

import numpyro.distributions as nd

from bayesdsl import dist

TEXT = (Path(__file__).parents[2] / "docs" / "distributions.md").read_text("utf-8")
NAMES = [name for name in dist.__all__ if name[0].isupper()]
FIRST_CELLS = "\n".join(re.findall(r"(?m)^\| (.*?) \|", TEXT))


def test_every_distribution_is_listed():
    assert [name for name in NAMES if not re.search(rf"`{name}[`(]", TEXT)] == []


def test_the_parameters_are_those_of_the_constructors():
    listed = {name: found for name, found in re.findall(r"`(\w+)\((.*?)\)`", FIRST_CELLS) if name in NAMES}
    assert len(listed) > 70
    for name, found in listed.items():
        family = getattr(dist, name)
        own = list(inspect.signature(family.__init__ if inspect.isclass(family) else family).parameters)
        assert found == ", ".join([each for each in own if each != "self"][: len(re.findall(r"\w+", found))]), name


def test_a_star_marks_what_numpyro_lacks():
    assert set(re.findall(r"`(\w+)\([^)]*\)` ★", FIRST_CELLS)) == set(NAMES) - set(nd.__all__)
