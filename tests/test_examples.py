"""The examples and the code in the docs run as they stand."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_the_first_example_shows_a_plan_a_summary_an_estimate_and_a_region(capsys):
    runpy.run_path(str(ROOT / "examples" / "pumps.py"))
    assert re.search(r"(?s)exact Gamma draw.*No problems.*r_hat.*Linear.*95%", capsys.readouterr().out)


@pytest.mark.parametrize("page", ["README.md", "docs/fitting.md", "docs/devices.md"])
def test_the_code_of_a_page_runs(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text("utf-8"))), "utf-8")
    assert runpy.run_path(str(script))["fit"].problems == []
