"""What reaches the store when the node or the store fails, and what shipping costs the store."""

import contextlib
import filecmp
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import minio
import psutil

import jobtape
from bench.harness import MIB, benchmark, log_text, ratio_row, row, wait_for
from jobtape._runner.plan import make_plan
from jobtape._spool.folder import TapeFolder
from jobtape._spool.tape import SpooledTape
from jobtape._store.backends.folder import FolderBackend
from jobtape._store.shipping import Shipper

KILLS = 100
OUTAGE_S = 60
ROUNDS = 10_000
IDLE_S = 180
TAIL_GIB = 10

_MINIO = minio.PROGRAM or "minio"
_INTERVAL_S = 5
_SIDE_BY_SIDE = 20

# Each line has the time at which it was written. The copy is made first, so it has all that the tape can have.
_CLOCKED_JOB = """
import os, time
copy = os.open("written", os.O_WRONLY | os.O_CREAT)
while True:
    line = b"%.6f %s\\n" % (time.monotonic(), os.urandom(40).hex().encode())
    os.write(copy, line)
    os.write(1, line)
    time.sleep(0.02)
"""

# It works for a fixed time between writes, and never catches up, so every wait adds to its elapsed time.
_PACED_JOB = """
import sys, time
text, seconds, name = open(sys.argv[1], "rb", buffering=0), int(sys.argv[2]), sys.argv[3]
open(name + ".began", "w").close()
began = time.monotonic()
for _ in range(seconds * 20):
    sys.stdout.buffer.write(text.read(500_000))
    sys.stdout.flush()
    time.sleep(0.05)
print(time.monotonic() - began, file=open(name + ".elapsed", "w"))
"""


@benchmark()
def node_loss(bench):
    def trial(folder, killed_at, written):
        shutil.rmtree(folder / "spool")
        tape = jobtape.Store(folder / "store").tape("j")
        held = _stdout_of(tape)
        first_lost = written[held.rfind(b"\n") + 1 :].split()
        behind_s = killed_at - float(first_lost[0]) if first_lost else 0
        return written.startswith(held) and tape.state == "lost", behind_s

    results = _kill_trials(bench, trial, longest_s=2.4 * _INTERVAL_S)
    sound, worst_s = sum(is_sound for is_sound, _ in results), max(behind_s for _, behind_s in results)
    yield row(
        f"SIGKILL everything and erase the spool, {KILLS} times",
        f"{sound} exact prefixes that read `lost`; at most {worst_s:.2f} s behind",
        f"All; ≤ {_INTERVAL_S + 1} s (one interval + 1 s)",
        sound == KILLS and worst_s <= _INTERVAL_S + 1,
    )


@benchmark()
def ship(bench):
    def trial(folder, _, written):
        segments = {int(path.name.split(".")[1]): path for path in folder.glob("spool/*/stdout.*.seg")}
        spooled = max((start + path.stat().st_size for start, path in segments.items()), default=0)
        subprocess.run(["jobtape", "ship", "--spool", folder / "spool"], check=True, stderr=subprocess.DEVNULL)
        tape = jobtape.Store(folder / "store").tape("j")
        return spooled > 0 and tape.complete and _stdout_of(tape) == written[:spooled]

    whole = sum(_kill_trials(bench, trial, longest_s=1.4 * _INTERVAL_S))
    work = f"The same with the spool kept, then `ship`, {KILLS} times"
    yield row(work, f"{whole} with every byte that reached the spool", "All", whole == KILLS)


@benchmark(_MINIO)
def outage(bench):
    """The job runs twice at once, recorded and into a file, so both meet the same machine."""
    seconds = OUTAGE_S + 6
    job = [sys.executable, "-c", _PACED_JOB, bench.text, str(seconds)]
    with _s3(bench) as proxy, open("plain", "wb") as plain:
        run = subprocess.Popen(["jobtape", "run", "-q", "--job", "j", "--", *job, "ours"], stderr=subprocess.DEVNULL)
        wait_for(lambda: os.path.exists("ours.began"))
        peer = subprocess.Popen([*job, "peer"], stdout=plain)
        time.sleep(2)
        proxy.refuse()
        time.sleep(OUTAGE_S)
        proxy.restore()
        statuses = run.wait(), peer.wait()
        bench.time("jobtape logs j >taped")
        is_whole = statuses == (0, 0) and jobtape.Store().tape("j").complete
    size, lost = os.path.getsize("plain"), os.path.getsize("plain") - os.path.getsize("taped")
    is_exact = is_whole and filecmp.cmp("plain", "taped", shallow=False)
    work = f"S3 down for {OUTAGE_S} s under a job writing 10 MB/s"
    yield row(work, f"{lost:,} of {size:,} bytes lost; {'exact' if is_exact else 'WRONG'}", "0 lost", is_exact)
    ours_s, peer_s = (float((bench.work / f"{name}.elapsed").read_text()) for name in ("ours", "peer"))
    yield ratio_row("The same, the job's own time", ours_s, "`> file`", peer_s, 1.05)


@benchmark()
def merging(bench):
    """The rounds are driven from here: at the usual interval they would take 14 hours.

    A piece's header and zstd frame take some 47 bytes, so the smallest rounds pass 3x before any merging.
    """
    text, chance = log_text(ROUNDS * 1000), random.Random(0)
    for size in (20, 50, 1000):
        bench.clear()
        config = make_plan("run", ["slow"], "slow", job="j").config
        folder, backend = TapeFolder(config.start.spool), _CountingFolder(str(bench.store))
        backend.make_root()
        os.close(folder.create(config))
        with contextlib.closing(SpooledTape(config, folder)) as tape:
            shipper = Shipper(tape, backend)
            for number in range(ROUNDS):
                time_us = config.start.time_us + round((number + chance.random()) * _INTERVAL_S * 1e6)
                tape.write(tape.stream("stdout"), text[number * size : (number + 1) * size], time_us)
                shipper.ship()
        folder.remove()
        raw, most = text[: ROUNDS * size], backend.most_pieces
        ratio, is_exact = backend.piece_bytes / len(raw), _stdout_of(jobtape.Store().tape("j")) == raw
        yield row(
            f"{ROUNDS:,} shipping rounds of {size} bytes",
            f"At most {most} objects; uploaded {ratio:.2f}x its raw size{'' if is_exact else '; WRONG'}",
            "≤ 64; ≤ 3x",
            most <= 64 and ratio <= 3 and is_exact,
        )


@benchmark(_MINIO)
def idle(bench):
    command = ["jobtape", "run", "--", "sh", "-c", "echo hello; cat"]
    pipe, null = subprocess.PIPE, subprocess.DEVNULL
    with _s3(bench) as proxy, subprocess.Popen(command, stdin=pipe, stdout=null, stderr=null):
        wait_for(lambda: any(request.target.endswith(".zst") for request in proxy.requests))
        proxy.requests.clear()
        time.sleep(IDLE_S)
        writes, reads = (sum(request.is_write == kind for request in proxy.requests) for kind in (True, False))
    measured = f"{writes} writes and {reads} reads in {IDLE_S} s"
    yield row("An idle attempt on S3", measured, "≤ 1 write per 30 s", 0 < writes <= IDLE_S / 30)


@benchmark(_MINIO)
def tail_s3(bench):
    with _s3(bench) as proxy:
        direct = os.environ | {"AWS_ENDPOINT_URL": proxy.server_url}
        command = ["jobtape", "run", "-q", "--job", "j", "--", "cat", *[bench.text] * TAIL_GIB]
        subprocess.run(command, env=direct, check=True, stderr=subprocess.DEVNULL)
        printed = subprocess.check_output(["jobtape", "logs", "j", "-n", "100"])
        requests, size = len(proxy.requests), proxy.bytes_down
        (task,) = json.loads(subprocess.check_output(["jobtape", "show", "j", "--json"]))["tasks"]
    is_right = printed == subprocess.check_output(["tail", "-n", "100", bench.text])
    is_right &= task["attempts"][0]["streams"]["stdout"] == {"size": TAIL_GIB << 30, "gaps": []}
    yield row(
        f"`logs -n 100` of {TAIL_GIB} GiB on S3",
        f"{requests} requests, {size / MIB:.2f} MiB{'' if is_right else '; WRONG'}",
        "≤ 10; ≤ 2 MiB",
        requests <= 10 and size <= 2 * MIB and is_right,
    )


def _kill_trials(bench, judge, longest_s):
    """Each trial has its own store and spool, and its kill falls anywhere in the first few intervals."""

    def trial(number):
        (folder := bench.work / str(number)).mkdir()
        options = ["--job", "j", "--store", "store", "--spool", "spool", "--segment-size", "8K"]
        command = ["jobtape", "run", "-q", *options, "--", sys.executable, "-S", "-c", _CLOCKED_JOB]
        run = subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)
        wait_for(lambda: time.sleep(0.05) or any(path.stat().st_size for path in folder.glob("spool/*/*.seg")))
        time.sleep(random.Random(number).uniform(0, longest_s))
        processes = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
        killed_at = time.monotonic()
        for signal_number in (signal.SIGSTOP, signal.SIGKILL):  # Stopped first, so that none sees another die.
            for process in processes:
                process.send_signal(signal_number)
        run.wait()
        wait_for(lambda: not any(TapeFolder(str(path)).is_locked() for path in folder.glob("spool/*")))
        return judge(folder, killed_at, (folder / "written").read_bytes())

    with ThreadPoolExecutor(_SIDE_BY_SIDE) as pool:
        return list(pool.map(trial, range(KILLS)))


def _stdout_of(tape):
    parts, cursor = [], 0
    while (chunk := tape.read("stdout", cursor)).data and not chunk.skipped:
        parts.append(chunk.data)
        cursor = chunk.cursor
    return b"".join(parts)


@contextlib.contextmanager
def _s3(bench):
    """Makes a bucket the store, and gives the proxy through which it is reached."""
    before = dict(os.environ)
    with minio.Minio(bench.work / "minio") as server, minio.Proxy(server.port) as proxy:
        os.environ.update(server.environment(proxy.url), JOBTAPE_STORE=server.make_bucket())
        try:
            yield proxy
        finally:
            os.environ.clear()
            os.environ.update(before)


class _CountingFolder(FolderBackend):
    def __init__(self, root):
        super().__init__(root)
        self.piece_bytes = self.most_pieces = 0
        self._pieces = set()

    def put(self, key, parts):
        super().put(key, parts)
        if key.endswith(".zst"):
            self._pieces.add(key)
            self.piece_bytes += sum(map(len, parts))
            self.most_pieces = max(self.most_pieces, len(self._pieces))

    def delete(self, keys):
        super().delete(keys)
        self._pieces -= set(keys)
