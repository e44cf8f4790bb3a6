"""Real jobs, followers and gc, under random kills, a full disk, and a store that is away, frozen or slow.

`make soak` runs it long. SOAK_ATTEMPTS and SOAK_SEED choose how long, and which troubles come when.
"""

import collections
import contextlib
import os
import random
import subprocess
import time

import psutil
import pytest
from support import JOBTAPE, numbered_lines, sh, wait_for

import jobtape
from jobtape._base.settings import Settings
from jobtape._spool.folder import Spool
from jobtape._store.backends.connect import backend_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

ATTEMPTS, SEED = int(os.environ.get("SOAK_ATTEMPTS", "300")), int(os.environ.get("SOAK_SEED", "0"))
TASKS_PER_BATCH = 100
SHORT_RUNS_PER_BATCH = 48
JOB = sh('echo "$JOBTAPE_REF" >> ran; seq "$0"; [ $(($0 % 7)) != 0 ] || sleep 0.3; echo done >&2')
QUIETLY = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def is_jobtape(process):
    return process.name().startswith("jobtape")


class Troubles:
    def __init__(self, jt, chance, spool_disk, proxy):
        self.counts = collections.Counter()
        self._jt, self._chance, self._disk, self._proxy = jt, chance, spool_disk, proxy

    def strike(self):
        kinds = [self.kill] * 4 + [self.fill_the_spool, self.take_the_store_away, self.harm_the_index]
        trouble = self._chance.choice(kinds + ([self.freeze_the_store, self.slow_the_store] if self._proxy else []))
        trouble()
        self.counts[trouble.__name__] += 1

    def kill(self):
        with contextlib.suppress(psutil.Error, IndexError):
            self._chance.choice(self._jt.processes(is_jobtape)).kill()

    def fill_the_spool(self):
        self._disk.fill()
        self._last()
        os.unlink(f"{self._disk.path}/filler")

    def take_the_store_away(self):
        self._proxy.refuse() if self._proxy else os.rename("mounted", "away")
        self._last()
        self._proxy.restore() if self._proxy else os.rename("away", "mounted")

    def harm_the_index(self):
        backend = backend_for(Settings().location())
        if found := [entry.key for entry in backend.walk("recent/")]:
            key = self._chance.choice(found)
            backend.put(key, [b"damaged"]) if key.endswith(".page") else backend.delete([key])

    def freeze_the_store(self):
        self._proxy.freeze()
        self._last()
        self._proxy.restore()

    def slow_the_store(self):
        for _ in range(5):
            self._proxy.freeze()
            time.sleep(0.1)
            self._proxy.restore()
            time.sleep(0.005)

    def _last(self):
        time.sleep(self._chance.uniform(0.1, 1))


def check(tape, gap_bytes):
    """Each byte is what was written. Only a tape that says so lacks any, and never for damage in the store."""
    assert tape.command, (tape.ref, tape.state, tape.id)
    for stream, written in (("stdout", numbered_lines(int(tape.command[-1]))), ("stderr", b"done\n")):
        cursor = 0
        for chunk in tape.follow(stream) if tape.started else ():
            assert chunk.data == written[chunk.cursor - len(chunk.data) : chunk.cursor], tape.ref
            assert {gap.reason for gap in chunk.gaps} <= {"spool-full", "spool-damaged", "left-behind", "lost"}
            gap_bytes.update({gap.reason: gap.end - gap.start for gap in chunk.gaps})
            cursor = chunk.cursor
        assert tape.state != "succeeded" or (cursor == len(written) and tape.complete), tape.ref


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_soak(jt, request, small_disk, monkeypatch, kind):
    proxy = request.getfixturevalue("s3") if kind == "s3" else None
    small_disk.remount("size=64M")
    monkeypatch.setenv("JOBTAPE_SPOOL", f"{small_disk.path}/spool")
    chance = random.Random(SEED)
    troubles, options = Troubles(jt, chance, small_disk, proxy), ("--ship-every", "0.2", "--segment-size", "64K")
    os.mkdir("mounted")
    jt.store.symlink_to("mounted")
    jt("doctor")
    batches, followers = [f"batch{number}" for number in range(ATTEMPTS // 2 // TASKS_PER_BATCH or 1)], []
    for batch in batches:
        sizes = [chance.choice([0, 3, 50, 4000, 60000]) + chance.randrange(7) for _ in range(TASKS_PER_BATCH)]
        jt("map", "-d", "--job", batch, "--retries", "9", *options, "--", *JOB, ":::", *sizes)
        plain = jt.start("run", "--job", f"plain-{batch}", *options, "--", *JOB, "700000", **QUIETLY)
        with open(f"{batch}.followed", "wb") as file:
            follow = ("logs", f"{batch}/{TASKS_PER_BATCH}", "-f", "--stream", "stdout")
            followers.append((jt.start(*follow, **QUIETLY | {"stdout": file}), batch))
        # These pack their own tapes, and some of them join packs and fold the index.
        each = [
            "xargs",
            "-P4",
            "-I{}",
            *sh('"$@" || true'),
            "-",
            JOBTAPE,
            "run",
            "--job",
            "short",
            "--task",
            batch + "-{}",
        ]
        short = subprocess.Popen([*each, "--", *JOB, "{}"], **QUIETLY | {"stdin": subprocess.PIPE})
        with short.stdin:
            short.stdin.write(numbered_lines(SHORT_RUNS_PER_BATCH))
        others = [plain, short, jt.start("gc", **QUIETLY), jt.start("wait", batch, **QUIETLY)]
        while any(process.poll() is None for process in others):
            troubles.strike()
            time.sleep(chance.uniform(0, 0.6))
        jt("wait", batch, status=None)
    wait_for(lambda: not jt.processes(is_jobtape), timeout_s=120)
    jt("ship")
    listed = jt.json("ls", "--state", "failed", "--state", "lost", "-n", ATTEMPTS)  # gc would mend the index first.
    jt("gc")

    store = jobtape.Store()
    tapes = [tape for job in store.jobs() for task in job.tasks() for tape in task.attempts()]
    gap_bytes, followed = collections.Counter(), 0
    for tape in tapes:
        check(tape, gap_bytes)
    assert len(tapes) >= ATTEMPTS // 2 // TASKS_PER_BATCH * TASKS_PER_BATCH
    assert {store.job(batch).state for batch in batches} == {"succeeded"}
    failing = {job.name for job in store.jobs() if job.state != "succeeded"}
    assert {job["job"] for job in listed} == failing
    assert all(folder.is_bare() for folder in Spool(f"{small_disk.path}/spool").folders())
    for follower, batch in followers:
        attempts = store.job(batch).tasks()[-1].attempts()
        if follower.wait() == 0 and len(attempts) == 1:
            assert (jt.folder / f"{batch}.followed").read_bytes() == numbered_lines(int(attempts[0].command[-1]))
            followed += 1
    ran = {ref.rpartition("@")[2] for ref in (jt.folder / "ran").read_text().split()}
    untaped = ran - {tape.id for tape in tapes}  # Only a kill while the spool is full too can do that.
    assert len(untaped) <= ATTEMPTS // 100 + TASKS_PER_BATCH // 10
    print(f"\n{kind}: {len(tapes)} attempts, {len(untaped)} with no tape, {followed} followers compared")
    print(f"bytes in gaps: {dict(gap_bytes)}; troubles: {dict(troubles.counts)}")
