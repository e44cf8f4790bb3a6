"""Text that users saved is read as they meant it."""

import pytest

from jobtape._base.text import guess_encoding

WESTERN = ["id\ncafé\n", "id,dose\na0,5 µg\na1,½\n", "sample,note\ns1,“Müller” 5°C\n"]
OTHER = ["id\na0\na1,✓\na2\n", "a0 ✓", "id,name\ns1,样本\n", "ID3,name\ns1,Łódź\n"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(text, encoding) for text in WESTERN + OTHER for encoding in ("utf-8", "utf-8-sig", "utf-16")]
    + [(text, encoding) for text in WESTERN for encoding in ("cp1252", "utf-16-le", "utf-16-be")],
)
def test_short_text_survives_each_documented_encoding(text, encoding):
    data = text.encode(encoding)
    assert data.decode(guess_encoding(data)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_accent_at_the_end_of_a_long_table_decides(encoding):
    data = ("s1,a.fq\n" * 100_000 + "s2,rénal.fq\n").encode(encoding)
    assert data.decode(guess_encoding(data)).endswith("rénal.fq\n")
