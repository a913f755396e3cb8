"""`help()` is the reference: each public function gives its arguments, its result and an example that runs."""

import doctest
import inspect
import re

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import pytest

import bayesdsl as bd

PUBLIC = {
    f"{prefix}{name}": getattr(module, name)
    for prefix, module in {
        "": bd,
        "priors.": bd.priors,
        "plot.": bd.plot,
        "loss.": bd.loss,
        "kernels.": bd.kernels,
    }.items()
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
PUBLIC |= {
    f"dist.{name}": getattr(bd.dist, name) for name in bd.dist.__all__ if name not in numpyro.distributions.__all__
}
FUNCTIONS = [name for name, each in PUBLIC.items() if not inspect.isclass(each)]
WITH_EXAMPLES = [name for name, each in PUBLIC.items() if ">>>" in (each.__doc__ or "")]


def section(text, title):
    found = re.search(rf"(?m)^{title}:\n((?:(?:    .*)?\n?)+)", text)
    return found[1] if found else ""


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_describes_its_arguments_and_its_result(name):
    text, signature = inspect.getdoc(PUBLIC[name]), inspect.signature(PUBLIC[name])
    assert re.findall(r"(?m)^    \**(\w+):", section(text, "Args")) == list(signature.parameters)
    assert section(text, "Returns").strip() or signature.return_annotation is None
    assert ">>>" in section(text, "Example")


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_prints_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"bd": bd, "dist": bd.dist, "np": np}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), names, name, None, None)
    report = []
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(
        example, out=report.append
    )
    plt.close("all")
    assert result.attempted
    assert not result.failed, "".join(report)
