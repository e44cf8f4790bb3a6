"""A pack is a plain zip file whose index can be read from its first bytes."""

import io
import zipfile

from jobtape._format import packs


def test_the_index_is_read_only_when_it_is_whole_and_sound():
    data = b"".join(packs.write(b"[1,2]", [packs.Member("a", b"a", 0)]))
    end = packs.index_end(data)
    assert packs.read_index(data[:end]) == b"[1,2]"
    assert {packs.read_index(data[:cut]) for cut in range(end)} == {None}
    assert packs.read_index(data.replace(b"[1,2]", b"[1,3]")) is None


def test_a_repeated_member_is_stored_once_and_without_a_warning(recwarn):
    (data,) = packs.write(b"[]", [packs.Member("a", b"old", 0), packs.Member("a", b"new", 0)])
    archive = zipfile.ZipFile(io.BytesIO(data))
    assert (archive.namelist(), archive.read("a"), recwarn.list) == (["index.json", "a"], b"new", [])
