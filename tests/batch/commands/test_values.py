"""Placeholders and lists of values."""

import subprocess

import pytest

from jobtape import InvalidArgument
from jobtape._batch.commands import values
from jobtape._batch.commands.template import Template, TemplateValues


@pytest.mark.parametrize(
    ("template", "filled"),
    [
        ("{} {.} {/} {/.} {#}", "d.x/a.fq.gz d.x/a.fq a.fq.gz a.fq 7"),
        ("${} ${HOME} {a,b} {1} {print $1} {other} {{}}", "${} ${HOME} {a,b} {1} {print $1} {other} {d.x/a.fq.gz}"),
    ],
)
def test_placeholders(template, filled):
    assert Template(template).fill(TemplateValues(7, ["d.x/a.fq.gz"])) == filled


def test_spaces_around_a_line_are_pointed_out(jt):
    (jt.folder / "list").write_text("a\nb \n")
    assert values.each_line("list").doubts == ["list: the spaces are kept around 1 value, as in 'b '"]


@pytest.mark.parametrize("value", ["2", "E", "a  b", 'it\'s "$(echo ran)" `echo ran` \\ *', ""])
@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ('p=x; echo "$p{}"', "x{}"),
        ("echo {}>out; cat out", "{}"),
        (r"echo $'\'{}\t' 'a$' {}", "'{}\t a$ {}"),
        ("cat <<E # don't\nit's {}\n{}\nE\necho {} '{}'", "it's {}\n{}\n{} {}"),
        ("cat <<-'END'; cat <<<'{}'\n\t$it's {}.\n\tEND\necho {}", "$it's {}.\n{}\n{}"),
        ("echo $((1 << 2)) '<<E'\necho '{}'", "4 <<E\n{}"),
    ],
)
def test_a_value_is_text_at_every_spot_of_a_script(script, printed, value):
    command = Template(script).fill_script(TemplateValues(1, [value]))
    assert subprocess.run(command, capture_output=True, text=True).stdout == printed.replace("{}", value) + "\n"


@pytest.mark.parametrize("data", [b"a b\nc\n", b"\xef\xbb\xbfa b\r\n \r\nc", "a b\r\nc\r\n".encode("utf-16")])
def test_a_list_as_people_save_it(tmp_path, data):
    (tmp_path / "list").write_bytes(data)
    assert values.each_line(str(tmp_path / "list")).rows == [["a b"], ["c"]]


def test_a_list_keeps_the_bytes_of_file_names(tmp_path):
    (tmp_path / "list").write_bytes(b"caf\xe9.fq\n")
    assert values.each_line(str(tmp_path / "list")).rows == [["caf\udce9.fq"]]


def test_an_endless_list_is_refused(jt):
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless:
        assert "1,000,000" in jt.error("map", "--each-line", "-", "--", "true", stdin=endless.stdout)


def test_array_indices_name_the_tasks():
    assert values.task_names(values.array("3, 7-9,0-20:10,8"), None) == ["3", "7", "8", "9", "0", "10", "20"]


@pytest.mark.parametrize("spec", ["", "9-1", "1-5:0", "a", "1-9%2", "0-99999999999999"])
def test_a_wrong_array_is_refused(spec):
    with pytest.raises(InvalidArgument, match="--array"):
        values.array(spec)
