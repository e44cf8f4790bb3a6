"""What the fuzz tests share. FUZZ_TIMES=100 tries a hundred times as many examples.

Time is bounded without a clock: where a parser could be slow, its input is so large that the test would never end.
"""

import contextlib
import json
import os
import tracemalloc

from hypothesis import Phase, settings
from hypothesis import strategies as st

import jobtape

MIB = 1 << 20
ODD_NUMBERS = [-1, 0, 1, 1 << 31, 10**12, 10**18, -(10**18), 1 << 63, 1 << 64, 10**30]


def examples(count):
    """A failure is shown as it was found: examples are small, and shrinking one that hangs would take hours."""
    return settings(max_examples=count * int(os.environ.get("FUZZ_TIMES", 1)), phases=[Phase.generate])


@contextlib.contextmanager
def memory_under(limit_bytes):
    tracemalloc.start()
    try:
        yield
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < limit_bytes, f"it took {peak_bytes // MIB} MiB"


@contextlib.contextmanager
def clear_errors():
    """Lets through none but our own, in one line."""
    try:
        yield
    except jobtape.Error as error:
        assert str(error) and "\n" not in str(error)


@st.composite
def garbled(draw, sound, atoms):
    """Text or bytes in which a few short stretches have been cut, doubled or replaced by one of `atoms`."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(sound)))
        end = start + draw(st.sampled_from([0, 1, 1, 2, 4, 20, len(sound)]))
        sound = sound[:start] + draw(st.sampled_from([*atoms, sound[:0], sound[start:end] * 2])) + sound[end:]
    return sound


@st.composite
def with_one_odd_value(draw, record):
    """JSON that is still JSON."""
    root = [json.loads(record)]
    holder, key = draw(st.sampled_from(list(_places(root))))
    others = [None, "", "\x1b[2J\0", [], {}, True, 1e308]
    holder[key] = draw(st.sampled_from(ODD_NUMBERS if type(holder[key]) in (int, float) else others))
    return json.dumps(root[0]).encode()


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])
