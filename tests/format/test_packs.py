"""A pack is a plain zip file whose index can be read from its first bytes."""

import io
import zipfile

import pytest

from jobtape._format import packs
from jobtape._format.names import new_id
from jobtape._format.records import PlaceInBatch


@pytest.mark.parametrize("name", [packs.DIGEST, packs.INDEX])
def test_the_front_is_read_only_when_it_is_whole_and_sound(name):
    row = packs.TapeRow("key", new_id(5), "succeeded", "n1", PlaceInBatch(0, 1, 0, 0))
    (data,) = packs.write([row], [packs.Member("a", b"a", 0)])
    found, end = packs.read_front(data, name)
    assert found == packs.read_front(data[:end], name)[0] == zipfile.ZipFile(io.BytesIO(data)).read(name)
    for cut in range(end):
        found, needed = packs.read_front(data[:cut], name)
        assert found is None and needed > cut
    assert packs.read_front(data.replace(b"n1", b"n2"), name)[0] is None


def test_a_repeated_member_is_stored_once_and_without_a_warning(recwarn):
    (data,) = packs.write([], [packs.Member("a", b"old", 0), packs.Member("a", b"new", 0)])
    archive = zipfile.ZipFile(io.BytesIO(data))
    assert (archive.namelist(), archive.read("a"), recwarn.list) == (["index.json", "a"], b"new", [])
