"""Several lists of values, and their placeholders."""

import pytest

from jobtape._base.errors import InvalidArgument
from jobtape._batch.commands import values
from jobtape._batch.commands.template import Command, TemplateValues

ROW = TemplateValues(7, ["d/a.fq", "b c"])


def test_the_last_list_changes_fastest():
    found = values.grid([["a", "b"], ["1", "2"], ["x"]], ":::")
    assert list(map("".join, found.rows)) == ["a1x", "a2x", "b1x", "b2x"] and found.columns == ["1", "2", "3"]


def test_too_many_combinations_are_refused_before_they_are_made():
    with pytest.raises(InvalidArgument, match="over 1,000,000"):
        values.grid([["a"] * 1000] * 9, ":::")


@pytest.mark.parametrize("columns", ["a,A", "a,2", "a,", "a,{b}", "a,b,c"])
def test_bad_names(columns):
    with pytest.raises(InvalidArgument, match="--columns"):
        values.with_columns(values.grid([["x"], ["y"]], ":::"), columns)


@pytest.mark.parametrize("columns", [["1", "2"], ["fq", "seed"]])
@pytest.mark.parametrize(
    ("word", "filled"),
    [
        ("{2}-{1}-{#}", ["b c-d/a.fq-7"]),
        ("{1.} {1/} {1/.}", ["d/a a.fq a"]),
        ("{}", ["d/a.fq", "b c"]),
        ("{/.}", ["a", "b c"]),
        ("<{/}>", ["<a.fq b c>"]),
        ("A{{2}} ${1} {3} {0} {1//} {1..2}", ["A{2} ${1} {3} {0} {1//} {1..2}"]),
    ],
)
def test_placeholders(columns, word, filled):
    assert Command([word], False, columns, has_escapes=columns[0] == "fq", is_grid=True).fill(ROW) == filled


def test_words_in_braces_count_only_once_the_lists_have_names():
    assert Command(["{fq/} {{x}}"], False, ["1", "2"], is_grid=True).fill(ROW) == ["{fq/} {{x}}"]
    assert Command(["{fq/} {{x}}"], False, ["fq", "b"], has_escapes=True, is_grid=True).fill(ROW) == ["a.fq {x}"]


def test_a_grid_runs_with_its_names_and_hides_its_secrets(jt):
    script = "printf '[%s]' {lr} {2/.}; : --token {3}"
    lists = [":::", "0.1", "a b", ":::", "d/x.y", ":::", "hunter2hunter2"]
    jt("map", "--job", "j", "--columns", "lr,data,k", "--name", "{1}-{data/.}", "--shell", "--", script, *lists)
    first, second = jt.json("ls", "j")
    assert (first["task"], list(first["values"].items())[:2]) == ("0.1-x", [("lr", "0.1"), ("data", "d/x.y")])
    assert jt("logs", f"j/{second['task']}").stdout == b"[a b][x]"
    assert not [path for path in jt.store.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_the_values_are_the_last_arguments_of_a_command_with_no_placeholder(jt):
    result = jt("map", "--dry-run", "--", "echo", "{3}", ":::", "a", "b", ":::", "c d")
    assert result.stdout == b"echo '{3}' a 'c d'\necho '{3}' b 'c d'\n" and b"{1} to {2}" in result.stderr
