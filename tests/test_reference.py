"""docs/reference.md says of each public name what `help()` says."""

import runpy
from pathlib import Path

from test_docstrings import PUBLIC

DOCS = Path(__file__).parent.parent / "docs"
SCRIPT = runpy.run_path(str(DOCS / "update_reference.py"))
TEXT = SCRIPT["PAGE"].read_text("utf-8")


def test_each_public_name_has_one_row():
    assert sorted(name for _, name in SCRIPT["ROW"].findall(TEXT)) == sorted(PUBLIC)


def test_each_meaning_is_the_first_line_of_a_docstring_and_a_whole_sentence():
    assert SCRIPT["updated"](TEXT) == TEXT, "Run python docs/update_reference.py."
    assert [name for name in PUBLIC if not SCRIPT["meaning"](name).endswith((".", "?"))] == []
