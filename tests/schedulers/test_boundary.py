"""Only a scheduler's own folder knows its name, its variables and its commands."""

import ast
import re
from pathlib import Path

import jobtape
from jobtape._schedulers import SCHEDULERS
from jobtape._schedulers.placement import JOB_VARIABLE_PREFIXES

SOURCE = Path(jobtape.__file__).parent


def nodes_outside_the_folders():
    for path in SOURCE.rglob("*.py"):
        if not (path.parent.parent.name == "_schedulers" and path.parent.name in SCHEDULERS):
            for node in ast.walk(ast.parse(path.read_text())):
                yield f"{path.relative_to(SOURCE)}:{getattr(node, 'lineno', 0)}", node


def test_nothing_else_branches_on_a_schedulers_name():
    branches = [
        place
        for place, node in nodes_outside_the_folders()
        if isinstance(node, ast.Compare | ast.Dict | ast.MatchValue)
        and any(isinstance(part, ast.Constant) and part.value in SCHEDULERS for part in ast.walk(node))
    ]
    assert branches == []


def test_nothing_else_reads_a_schedulers_variables():
    variable = re.compile(rf"({'|'.join(JOB_VARIABLE_PREFIXES)})\w*")
    readers = [
        place
        for place, node in nodes_outside_the_folders()
        if isinstance(node, ast.Constant) and variable.fullmatch(str(node.value))
    ]
    # This one runs inside the job's own Python, which cannot import jobtape.
    assert [place for place in readers if "sitecustomize" not in place] == []
