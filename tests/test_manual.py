"""The code in the manual runs without a warning, the worked examples are right, and every link leads somewhere."""

import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from checks import LARGEST_Z, assert_moments
from scipy import special, stats

ROOT = Path(__file__).parent.parent
GUIDES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*GUIDES, *sorted(ROOT.glob("docs/examples/*.md")), *sorted(ROOT.glob("examples/**/*.md"))]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))


def links(page):
    """Each as the file that it names, and its anchor."""
    found = re.findall(r"\]\(([\w./-]*)(?:#([^)]+))?\)", prose(page))
    return [((page.parent / path if path else page).resolve(), anchor) for path, anchor in found]


def anchors(page):
    return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in re.findall(r"(?m)^#+ (.*)", prose(page))]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the blocks of a page in a folder that holds only the data, and gives their variables."""
    shutil.copytree(ROOT / "examples" / "data", tmp_path / "examples" / "data")
    monkeypatch.chdir(tmp_path)

    def variables(page):
        script = tmp_path / "page.py"
        script.write_text("\n".join(re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text("utf-8"))), "utf-8")
        return runpy.run_path(str(script))

    return variables


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_each_link_leads_to_a_file_and_a_heading(page):
    broken = [(to, anchor) for to, anchor in links(page) if not to.exists() or (anchor and anchor not in anchors(to))]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {to for to, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in ROOT.glob("docs/**/*.md")} - linked == set()


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_the_code_of_a_guide_runs_without_a_warning(page, run):
    run(page)  # pyproject.toml makes each FitWarning an error


@pytest.mark.slow
def test_the_glmm_contrast_is_the_one_that_the_draws_give(run):
    found = run("docs/examples/glmm.md")
    fit = found["fit"]
    on_placebo = 8 * np.exp(fit["own"].values.sum(axis=-1)).mean(axis=-1)
    np.testing.assert_allclose(found["prevented"], on_placebo * (1 - fit["rate_ratio"].values))
    np.testing.assert_allclose(found["expected"][..., 1] / found["expected"][..., 0], fit["rate_ratio"])


@pytest.mark.slow
def test_the_evppi_of_the_meta_analysis_agrees_with_quadrature_over_the_other_inputs(run):
    found = run("docs/examples/meta-analysis.md")
    risk = stats.beta.ppf((np.arange(400) + 0.5) / 400, 10, 1990)
    effect = found["fit"]["local_effect"].values.reshape(-1, 1)
    benefit = (risk - special.expit(special.logit(risk) + effect)) * (800 + 3000 * 1.5) - 5
    assert found["choice"].action == "vaccinate"
    for name, others in {"efficacy": 1, "risk": 0}.items():
        exact = np.maximum(benefit.mean(axis=others), 0).mean() - max(benefit.mean(), 0)
        assert found["evppi"][name].value == pytest.approx(exact, abs=LARGEST_Z * found["evppi"][name].mcse)


@pytest.mark.slow
def test_the_occupancy_scores_agree_with_leaving_each_site_out_by_quadrature(run):
    found = run("docs/examples/occupancy.md")
    seen, grid = found["detected"].sum(axis=1)[:, None, None], (np.arange(200) + 0.5) / 200

    def given(p):
        return p**seen * (1 - p) ** (11 - seen)

    def elpd(prior, sites):
        posterior = prior * sites.prod(axis=0)
        return np.log(posterior.sum() / (posterior / sites).sum(axis=(1, 2))).sum()

    psi, density = grid[:, None], 8 * grid[:, None]
    constant = elpd(1, psi * given(grid) + (1 - psi) * (seen == 0))
    by_count = sum(stats.poisson.pmf(n, density) * given(1 - (1 - grid / 2) ** n) for n in range(40))
    royle_nichols = elpd(np.exp(-0.2 * density), by_count)
    # With two parameters and 1,000 effective draws, the Monte Carlo error of an elpd is about 0.05.
    np.testing.assert_allclose(found["table"]["elpd_loo"], [constant, royle_nichols], atol=LARGEST_Z * 0.05)


@pytest.mark.slow
def test_the_seasonal_forecast_continues_each_draw_of_the_level(run):
    found = run("docs/examples/forecast.md")
    fit = found["fit"]
    mean = fit["level"].values[..., -1:] + fit["seasonal"].values[..., :6]
    variance = fit["noise_sd"].values[..., None] ** 2 + fit["step_sd"].values[..., None] ** 2 * np.arange(1, 7)
    assert_moments((found["ahead"].values - mean) / np.sqrt(variance), 0, 1)
