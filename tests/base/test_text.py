"""Text that users saved is read as they meant it."""

import random

import pytest

from jobtape._base.text import guess_encoding, is_wide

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


@pytest.mark.parametrize("seed", range(5))
def test_valid_utf8_is_never_misread(seed):
    chance = random.Random(seed)
    alphabets = [range(1, 128), range(128, 0x250), range(0x2000, 0x2800), range(0xD800), range(0x10000, 0x110000)]
    for _ in range(1000):
        used = chance.sample(alphabets, chance.randint(1, 3))
        text = "".join(chr(chance.choice(chance.choice(used)) or 10) for _ in range(chance.choice([1, 2, 3, 8, 100])))
        data = text.encode()
        assert data.decode(guess_encoding(data)) == text


@pytest.mark.parametrize(
    "text", ["", "# coding: cp1252\né\n", "a\0b\0", "./é.fq\0./b.fq\0", "é\n" + "\0" * 999 + "a\n"]
)
def test_utf8_is_not_misread_for_its_nuls_or_what_it_declares(text):
    data = text.encode()
    assert data.decode(guess_encoding(data)) == text


def test_utf8_that_is_cut_within_a_character_is_not_taken_for_wide_text():
    assert not is_wide(guess_encoding("10%|▏\n20%|▏".encode()[:-1]))
