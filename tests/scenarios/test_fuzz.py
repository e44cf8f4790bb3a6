"""Our own parsers, given anything: an answer or one of our errors, and never a traceback."""

import contextlib

import pytest
from fuzzing import examples
from hypothesis import given
from hypothesis import strategies as st

import jobtape
from jobtape._base import units
from jobtape._base.settings import Location
from jobtape._batch.client import make_options
from jobtape._batch.commands import values
from jobtape._batch.commands.table import read_table
from jobtape._batch.commands.template import Command, TemplateValues
from jobtape._batch.private.manifest import BatchOptions
from jobtape._batch.worker import script
from jobtape._diagnosis.findings import explain
from jobtape._diagnosis.rules import load_built_in
from jobtape._diagnosis.tapes import attempts_of
from jobtape._inputs.spec import parse_inputs
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.refs import parse_ref


def made_of(*atoms):
    return st.lists(st.sampled_from(atoms) | st.text(max_size=2), max_size=12).map("".join)


TYPED = made_of(*"0159.-:,/@[]{}%= eEkMdhms\0٣²", "9" * 30, "://", "#sha256=", "http", "nan", "inf")
PARSERS = [
    *(units.parse_size, units.parse_duration, units.parse_time, parse_ref, values.array),
    lambda text: parse_inputs([f"a={text}"]),
    lambda text: make_options(BatchOptions(), exclude=text),
    lambda text: make_options(BatchOptions(), mem=text),
    lambda text: Command([text], True, ["k"]).fill(TemplateValues(1, [text])),
    lambda text: script.read_progress(f"jobtape: the launch began on n at {text}".encode(errors="replace")),
]


@examples(300)
@given(TYPED)
def test_what_people_type(text):
    for parse in PARSERS:
        try:
            parse(text)
        except jobtape.InvalidArgument as error:
            assert str(error)


@examples(150)
@given(made_of(*'ab,;\t|"\n\r \ufeff\0'), st.sampled_from(["{}", "{a}", "{a} {b}"]))
def test_tables(tmp_path, text, template):
    (tmp_path / "t").write_bytes(text.encode(errors="replace"))
    with contextlib.suppress(jobtape.InvalidArgument):
        found = read_table(str(tmp_path / "t"), [template])
        assert found.rows and all(len(row) == len(found.columns) for row in found.rows)


@pytest.mark.slow
def test_a_store_with_any_one_object_damaged(jt):
    jt("map", "--job", "j", "--max-fails", "1", "-j", "1", "--", "seq", ":::", "300", "x", "5", status=1)
    jt("run", "--job", "j", "--task", "loose", "-q", "--", "seq", "300")
    sound = {path: path.read_bytes() for path in sorted(jt.store.rglob("*")) if path.is_file() and path.stat().st_size}
    written = b"".join(b"%d\n" % number for number in range(1, 301))

    rulebook = load_built_in()

    @examples(200)
    @given(st.sampled_from(list(sound)), st.floats(0, 1), st.sampled_from([b"", b"\0", b"9", b"-", b"\xff" * 4, b'"']))
    def check(path, where, patch):
        data, at = sound[path], int(where * (len(sound[path]) - 1))
        path.write_bytes(data[:at] + patch + data[at + len(patch) :] if patch else data[:at])
        try:
            for task in jobtape.Store().job("j").tasks():
                assert task.state
                for tape in task.attempts():
                    assert tape.read("stdout").data in (b"", written)
            explain(rulebook, attempts_of(Catalog(Location(str(jt.store))).job("j")), 1 << 20)
        except jobtape.Error as error:
            assert "\n" not in str(error)
        finally:
            path.write_bytes(data)

    check()
