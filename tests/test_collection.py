"""pytest passes over folders with certain names, such as dist, without a word."""

from fnmatch import fnmatch
from pathlib import Path


def test_no_folder_of_tests_is_passed_over(pytestconfig):
    root = Path(__file__).parent
    folders = {part for path in root.rglob("test_*.py") for part in path.relative_to(root).parent.parts}
    assert "dist" in folders
    assert not [name for name in folders for pattern in pytestconfig.getini("norecursedirs") if fnmatch(name, pattern)]


def test_every_file_with_tests_is_named_so_that_it_is_collected():
    files = [path for path in Path(__file__).parent.rglob("*.py") if "\ndef test_" in path.read_text()]
    assert files
    assert not [path for path in files if not path.name.startswith("test_")]
