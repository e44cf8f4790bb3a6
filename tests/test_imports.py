"""The shape of the package's imports. `make lint` checks the layers between its folders."""

import graphlib
import subprocess
import sys

import grimp
import pytest


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("jobtape", cache_dir=None)  # It sees late imports, and those under TYPE_CHECKING.
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "jobtape._api.tape" in imports["jobtape"], "the graph lacks imports under TYPE_CHECKING"
    assert "jobtape._cli.main" in imports["jobtape._cli"], "the graph lacks imports inside functions"
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(f"these modules form a circle: {' -> '.join(reversed(error.args[1]))}")


@pytest.mark.parametrize(
    ("call", "unwanted"),
    [
        (["run", "--", "true"], ["rich", "jobtape._batch", "jobtape._diagnosis", "jobtape._jobs", "jobtape._reading"]),
        (["ls"], ["rich", "jobtape._batch", "jobtape._diagnosis", "jobtape._runner", "jobtape._reading"]),
        (["run", "--", "true"], ["charset_normalizer"]),
        (["map", "--", "true", ":::", "é"], ["charset_normalizer"]),
        (["why", "/dev/null"], ["charset_normalizer"]),
        (["--help"], ["logging", "rich", "starlette", "jobtape._web"]),
    ],
)
def test_a_command_does_not_load_what_only_its_neighbours_need(jt, call, unwanted):
    jt("run", "--", "true")  # This makes a store to list.
    command = [sys.executable, "-X", "importtime", "-m", "jobtape", *call]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "jobtape._cli.main" in loaded and loaded.isdisjoint(unwanted)
