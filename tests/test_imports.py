"""The shape of the package's imports. `make lint` checks the layers between its folders."""

import graphlib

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
