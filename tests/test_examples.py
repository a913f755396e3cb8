"""The examples and the code in the docs run as they stand."""

import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from checks import assert_mean
from scipy import stats

ROOT = Path(__file__).parent.parent


def test_the_first_example_shows_a_plan_a_summary_an_estimate_and_a_region(capsys):
    runpy.run_path(str(ROOT / "examples" / "pumps.py"))
    assert re.search(r"(?s)exact Gamma draw.*No problems.*r_hat.*Linear.*95%", capsys.readouterr().out)


def test_the_penguins_go_from_a_frame_to_a_decision_that_least_squares_agrees_with(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(ROOT / "examples" / "penguins.py"))
    birds, fit, choice = example["birds"], example["fit"], example["choice"]
    assert {file.name for file in tmp_path.iterdir()} == {"penguins.nc", "penguins_check.png", "penguins_decision.png"}
    assert fit["base"]["species"].values.tolist() == ["Adelie", "Chinstrap", "Gentoo"]
    assert fit.observed["male"].isnull().sum() == 9

    whole = birds.dropna()
    design = np.column_stack([pd.get_dummies(whole["species"]), (whole["flipper_length_mm"] - 200) / 10, whole["male"]])
    best, (squares,), *_ = np.linalg.lstsq(design, whole["kg"])
    sd = np.sqrt(squares / (len(whole) - 5))
    covariance = sd**2 * np.linalg.inv(design.T @ design)
    # Least squares drops 9 weighed birds of 342, which moves an estimate by about √(9 / 342) of its standard error.
    slack = 3 * np.sqrt(9 / 342)
    coefficients = [*fit["base"].transpose("species", ...), fit["per_cm"], fit["if_male"]]
    for draws, value, error in zip(coefficients, best, np.sqrt(np.diag(covariance)), strict=True):
        assert_mean(draws, value, rounding=slack * error)
    for bird, row in enumerate(np.array([[0, 0, 1, 2.5, 1], [1, 0, 0, -1.5, 0]])):
        assert_mean(example["weights"][..., bird], row @ best, rounding=slack * np.sqrt(row @ covariance @ row))

    costs = {kg: 40 * kg + 10 * stats.norm.sf(kg, design @ best, sd).sum() for kg in (5.5, 6, 6.5, 7)}
    assert choice.resolved
    assert choice.action == f"{min(costs, key=costs.get)} kg scale"


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_the_code_of_a_page_runs_without_a_warning_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    text, script = page.read_text("utf-8"), tmp_path / "page.py"
    script.write_text("\n".join(re.findall(r"(?s)```python\n(.*?)```", text)), "utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script))
    assert [link for link in re.findall(r"\]\(([\w./-]+)[#)]", text) if not (page.parent / link).exists()] == []


def test_the_model_choice_example_agrees_with_the_student_t_evidence():
    found = runpy.run_path(str(ROOT / "examples" / "model_choice.py"))
    design, kg = found["measures"].to_numpy(), found["kg"]
    law = stats.multivariate_t(np.full(len(kg), 4), 0.05 * (np.eye(len(kg)) + 9 + design @ design.T), 4)
    assert found["table"].loc["all three", "log_evidence"] == pytest.approx(law.logpdf(kg))
    assert found["factors"][1] < 0.01 < 10 < found["factors"][1e6]
