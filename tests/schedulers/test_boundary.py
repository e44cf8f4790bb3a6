"""Only a scheduler's own folder knows its name, its variables and its commands."""

import ast
import re
from pathlib import Path

import jobtape
from jobtape._schedulers import SCHEDULERS
from jobtape._schedulers.placement import JOB_VARIABLE_PREFIXES

SOURCE = Path(jobtape.__file__).parent


def nodes_outside_the_folders(*words):
    """Parses only the files in which a string begins with one of these words."""
    for path in SOURCE.rglob("*.py"):
        is_inside = path.parent.parent.name == "_schedulers" and path.parent.name in SCHEDULERS
        if not is_inside and re.search(f"[\"']({'|'.join(words)})", text := path.read_text()):
            for node in ast.walk(ast.parse(text)):
                yield f"{path.relative_to(SOURCE)}:{getattr(node, 'lineno', 0)}", node


def test_nothing_else_branches_on_a_schedulers_name():
    branches = [
        place
        for place, node in nodes_outside_the_folders(*SCHEDULERS)
        if isinstance(node, ast.Compare | ast.Dict | ast.MatchValue)
        and any(isinstance(part, ast.Constant) and part.value in SCHEDULERS for part in ast.walk(node))
    ]
    assert branches == []


def test_nothing_else_reads_a_schedulers_variables():
    variable = re.compile(rf"({'|'.join(JOB_VARIABLE_PREFIXES)})\w*")
    readers = [
        place
        for place, node in nodes_outside_the_folders(*JOB_VARIABLE_PREFIXES)
        if isinstance(node, ast.Constant) and variable.fullmatch(str(node.value))
    ]
    # This one runs inside the job's own Python, which cannot import jobtape.
    assert [place for place in readers if "sitecustomize" not in place] == []
