"""Random writes, rotations, shipping rounds, restarts, trims and reads, against plain bytes."""

import tempfile

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from tapes import Taping

import jobtape
from jobtape._base.settings import Location
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.gc import Collector
from jobtape._reading.merged_reader import MergedReader, Window

STREAMS = st.sampled_from(["stdout", "stderr"])
TEXT = st.lists(st.sampled_from([b"\n", b"\n", b"a", b"\xff", b"line\n", b"x" * 70, b"y\n" * 900])).map(b"".join)


def lines_of(data):
    *whole, rest = data.split(b"\n")
    return [line + b"\n" for line in whole] + [rest] * bool(rest)


class TapeMatchesBytes(RuleBasedStateMachine):
    @initialize(segment_size=st.sampled_from([97, 1000, 1 << 20]), keep=st.sampled_from(["all", 1, 300, 9000]))
    def begin(self, segment_size, keep):
        self.store = tempfile.mkdtemp(dir=".")
        self.taping = Taping(store=self.store, segment_size=segment_size, keep=keep)
        self.tape = jobtape.Store(self.store).tape("j")
        self.keep = keep
        self.written = {"stdout": b"", "stderr": b""}
        self.is_live = True

    @precondition(lambda self: self.is_live)
    @rule(stream=STREAMS, data=TEXT, then=st.sampled_from(["", "", "rotate", "ship", "trim", "restart"]))
    def write(self, stream, data, then):
        self.taping.write(data, stream)
        self.written[stream] += data
        spooled = self.taping.tape
        steps = {"rotate": spooled.stream(stream).rotate, "trim": spooled.apply_keep, "": lambda: None}
        (steps.get(then) or getattr(self.taping, then))()

    @precondition(lambda self: self.is_live and len(self.written["stdout"]) > 3000)
    @rule(is_packed=st.booleans())
    def finish(self, is_packed):
        self.taping.finish()
        self.is_live = False
        if is_packed:
            list(Collector(Catalog(Location(self.taping.config.location.url)), None, False).collect(None, None))

    @rule(stream=STREAMS, where=st.floats(0, 1.1), max_bytes=st.integers(1, 5000))
    def read(self, stream, where, max_bytes):
        written, gap = self.written[stream], self.gap(stream)
        cursor = int(len(written) * where)
        start = gap.stop if cursor in gap else cursor
        end = max(start, min(start + max_bytes, gap.start if gap and start < gap.start else len(written)))
        chunk = self.tape.read(stream, cursor, max_bytes)
        assert (chunk.data, chunk.cursor, chunk.skipped) == (written[start:end], end, start - cursor)
        assert chunk.done == (not self.is_live and end >= len(written))

    @rule(stream=STREAMS, lines=st.integers(0, 1200))
    def tail(self, stream, lines):
        held = lines_of(self.held(stream))
        assert self.tape.tail(stream, lines) == b"".join(held[max(0, len(held) - lines) :])

    def teardown(self):
        if not hasattr(self, "taping"):
            return
        if self.is_live:
            self.taping.finish()
        for stream, written in self.written.items():
            followed = b"".join(chunk.data for chunk in self.tape.follow(stream))
            assert followed == self.held(stream)
            assert len(followed) == (len(written) if self.keep == "all" else min(len(written), self.keep))

    def gap(self, stream):
        (gap,) = self.taping.tape.stream(stream).gaps or [None]
        assert gap is None or (gap.reason, gap.start) == ("keep", self.keep // 2)
        return range(gap.start, gap.end) if gap else range(0)

    def held(self, stream):
        gap = self.gap(stream)
        return self.written[stream][: gap.start] + self.written[stream][gap.stop :]


TestCursorsLastAndBytesAreExact = TapeMatchesBytes.TestCase
TestCursorsLastAndBytesAreExact.settings = settings(max_examples=50, stateful_step_count=30)

WRITES = st.lists(st.tuples(STREAMS, st.sampled_from([b"a\n", b"b", b"\n", b"c\nd\ne", b"\n\n"])), max_size=14)


@settings(max_examples=60)
@given(WRITES, st.integers(0, 15), st.integers(0, 15), st.none() | st.integers(0, 8))
def test_playback_gives_whole_lines_in_the_order_they_began_within_any_window(writes, since, until, last):
    store = tempfile.mkdtemp(dir=".")
    taping, lines, open_line = Taping(store=store, segment_size=5), [], {}
    for second, (stream, data) in enumerate(writes, 1):
        taping.write(data, stream, second * 10**6)
        for part in lines_of(data):
            if stream not in open_line:
                open_line[stream] = [second, b""]
                lines.append(open_line[stream])
            open_line[stream][1] += part
            if part.endswith(b"\n"):
                del open_line[stream]
    taping.finish()
    wanted = [text for second, text in lines if since <= second < until]
    tape = Catalog(taping.config.location).job("j").tapes[0]
    playback = MergedReader(tape, Window(since=since * 10**6, until=until * 10**6, last_lines=last), needs_times=False)
    played = b"".join(run.content for run in playback.read())
    assert played == b"".join(wanted if last is None else wanted[max(0, len(wanted) - last) :])
    assert playback.is_done
