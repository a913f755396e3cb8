"""The examples and the code in the docs run as they stand."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_the_first_example_shows_a_plan_a_summary_an_estimate_and_a_region(capsys):
    runpy.run_path(str(ROOT / "examples" / "pumps.py"))
    assert re.search(r"(?s)exact Gamma draw.*No problems.*r_hat.*Linear.*95%", capsys.readouterr().out)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_the_code_of_a_page_runs_without_a_warning_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    text, script = page.read_text("utf-8"), tmp_path / "page.py"
    script.write_text("\n".join(re.findall(r"(?s)```python\n(.*?)```", text)), "utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script))
    assert [link for link in re.findall(r"\]\(([\w./-]+)[#)]", text) if not (page.parent / link).exists()] == []
