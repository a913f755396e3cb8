"""Draw the pictures of the manual, into this folder: python docs/images/draw.py

The real data are those of the examples: see examples/data/README.md. The rest are simulated.
"""

import contextlib
import re
import runpy
import tempfile
from pathlib import Path

import numpy as np
import xarray as xr

import bayesdsl as bd

HERE = Path(__file__).resolve().parent
rng = np.random.default_rng(0)


def names_of_page(page):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (HERE.parent / page).read_text("utf-8"))
    Path("page.py").write_text("\n".join(blocks), "utf-8")
    return runpy.run_path("page.py")


def of_examples():
    guide, trial = names_of_page("pictures.md"), names_of_page("survival.md")
    nile, penguins = (
        runpy.run_path(str(HERE.parents[1] / "examples" / name)) for name in ("forecast.py", "penguins.py")
    )
    actions = {"usual care": 0, "new drug": 1}
    return {
        "acceptability": bd.plot.acceptability(
            guide["posterior"], guide["loss"], actions, over=guide["prices"], xlabel="$ per QALY"
        ),
        "survival": bd.plot.survival(trial["m"], trial["fit"], by="arm"),
        "forecast": bd.plot.predictive(nile["predicted"], nile["fit"], x=xr.DataArray(nile["years"], name="year")),
        "predictive": penguins["check"],
    }


def of_simulated_draws():
    size = 8000
    shapes = {
        "two modes": rng.normal(np.where(rng.random(size) < 0.6, -2, 2), 0.6),
        "spike and slab": rng.normal(1, 0.6, size) * (rng.random(size) < 0.7),
        "count": rng.poisson(4, size),
        "Cauchy": rng.standard_cauchy(size),
        "bounded": np.abs(rng.normal(size=size)),
        "poles": rng.beta(0.5, 0.5, size),
    }
    ratios = np.exp(rng.normal([0.7, 0.2, -0.1, -0.6], [0.2, 0.1, 0.3, 0.25], (1, size, 4)))
    terms = {"term": ["smoker", "ten years older", "male", "vaccinated"]}
    visits = rng.poisson(4, 200) * (rng.random(200) < 0.75)
    replicates = rng.poisson(rng.gamma(visits.sum(), 1 / 200, (2000, 1)), (2000, 200))
    return {
        "posteriors": bd.plot.posterior(shapes),
        "forest": bd.plot.forest(xr.DataArray(ratios, terms, ("chain", "draw", "term"), "odds ratio"), log=True),
        "counts": bd.plot.predictive({"visits": bd.as_draws(replicates, chains=False)}, visits),
    }


with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
    for name, figure in (of_examples() | of_simulated_draws()).items():
        figure.savefig(HERE / f"{name}.png", dpi=90)
