"""Give each name in reference.md the first line of its docstring as its meaning.

    python docs/update_reference.py

A new name needs a row that links to its guide, in the section where it belongs. Its meaning may be left empty.
"""

import inspect
import re
from operator import attrgetter
from pathlib import Path

import bayesdsl as bd

PAGE = Path(__file__).with_name("reference.md")
ROW = re.compile(r"(?m)^(\| \[`bd\.([\w.]+)`\]\([^)]+\) \|).*$")


def meaning(name):
    first_line = inspect.getdoc(attrgetter(name)(bd)).partition("\n")[0]
    return first_line.replace("|", r"\|")


def updated(text):
    return ROW.sub(lambda row: f"{row[1]} {meaning(row[2])} |", text)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text("utf-8")), "utf-8")
