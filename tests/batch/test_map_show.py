"""`map --show` prints each task's output as the task ends."""

import os

from support import needs_linux, sh, wait_for


def test_output_comes_as_each_task_ends_unmixed_and_only_from_its_last_attempt(jt):
    script = """echo $0 begins; echo $0 warns >&2
        if [ $0 = slow ]; then until [ -e go ]; do sleep 0.05; done; elif mkdir tried 2>&-; then exit 1; fi
        echo $0 ends"""
    batch = jt.start("map", "--show", "-j2", "--retries", "1", "--", *sh(script), "{}", ":::", "slow", "quick")
    assert [batch.stdout.readline(), batch.stdout.readline()] == [b"quick begins\n", b"quick ends\n"]
    (jt.folder / "go").touch()
    assert (batch.stdout.read(), batch.wait()) == (b"slow begins\nslow ends\n", 0)
    assert b"\nquick warns\nslow warns\njobtape" in batch.stderr.read()


def test_a_reader_that_stalls_and_then_leaves_holds_up_no_task(jt):
    batch = jt.start("map", "--show", "-j1", "--", *sh("seq 100000; touch $0"), "{}", ":::", "a", "b", "c")
    wait_for(lambda: os.path.exists("c"))
    assert batch.stdout.readline() == b"1\n"
    batch.stdout.close()
    assert batch.wait() == 0 and batch.stderr.read().endswith(b"3 tasks: 3 succeeded\n")


@needs_linux
def test_output_that_cannot_be_written_is_no_success(jt):
    with open("/dev/full", "wb") as full:
        said = jt("map", "--show", "--", "echo", ":::", "a", "b", stdout=full, status=1).stderr
    assert said.count(b"cannot show the output") == 1 and said.endswith(b"2 succeeded\n")
    assert "choose one" in jt.error("map", "--show", "-d", "--", "echo", ":::", "a")
