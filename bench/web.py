"""Whether the viewer slows as a tape grows, and what downloads, followers and hours of output cost."""

import base64
import contextlib
import json
import os
import random
import selectors
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from serving import chromium, serve

from bench.harness import GIB, MIB, benchmark, ratio_row, row, wait_for

_ERROR = "RuntimeError: CUDA out of memory."

# Each gives the page's own milliseconds, up to the frame after the rows came.
_OPENED = """async () => {
  while (!document.querySelector(".row.evidence")) await new Promise(requestAnimationFrame);
  await new Promise((done) => setTimeout(done));
  return performance.now();
}"""
_JUMPED = """async (share) => {
  const [rows, field] = [document.querySelector(".rows"), document.querySelector(".go-to input")];
  const began = performance.now();
  field.value = share;
  field.form.requestSubmit();
  while (rows.isConnected) await new Promise(requestAnimationFrame);
  await new Promise((done) => setTimeout(done));
  return performance.now() - began;
}"""


@contextlib.contextmanager
def running_server():
    server = serve()
    try:
        yield server
    finally:
        server.stop()


@benchmark("chromium")
def viewer(bench):
    """Both tapes failed, so opening includes finding the evidence. A new server has nothing cached."""
    for job, text in {"small": f"head -c {MIB} {bench.text}", "large": f"cat{f' {bench.text}' * 10}"}.items():
        bench.time(f"! jobtape run -q --job {job} -- sh -c '{text}; echo {_ERROR} >&2; exit 1'")
    os.sync()
    chance, jumps_s = random.Random(0), {"large": [], "small": []}

    def open_and_jump(job):
        with running_server() as server, browser.new_context() as context:
            page = context.new_page()
            page.goto(f"{server.url}#tape={job}", wait_until="commit")
            opened_s = page.evaluate(_OPENED) / 1000
            for share in chance.sample(range(5, 95, 15), 6):
                time.sleep(0.2)
                jumps_s[job].append(page.evaluate(_JUMPED, f"{share + chance.random():.3f}%") / 1000)
        return opened_s

    with chromium() as browser:
        large, small = bench.medians(7, lambda: open_and_jump("large"), lambda: open_and_jump("small"))
    yield ratio_row("Viewer: first lines on screen in 10 GiB", large, "that in 1 MiB", small, 1.5)
    large, small = map(statistics.median, jumps_s.values())
    yield ratio_row("Viewer: a jump in 10 GiB", large, "that in 1 MiB", small, 1.5)


@benchmark("curl", "zstdcat")
def download(bench):
    bench.time(f"jobtape run -q --job j -- cat {bench.text}")
    os.sync()
    pieces = sorted(map(str, bench.store.glob("jobs/*/tasks/*/*/stdout/*.zst")))
    with running_server() as server:
        header, url = f"Authorization: Bearer {server.token}", f"{server.address}/api/v1/download?ref=j"
        curl = ["curl", "--silent", "--fail", "--noproxy", "*", "--header", header, url]
        ours, theirs = bench.medians(7, curl, ["zstdcat", *pieces])
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    peak_mib = int(status.partition("VmHWM:")[2].split()[0]) / 1024
    yield ratio_row("Download of 1 GiB with `curl`", ours, "`zstdcat`", theirs, 1.5)
    yield row("The server's peak memory in that", f"{peak_mib:.0f} MiB", "≤ 200 MiB", peak_mib <= 200)


@benchmark()
def followers(bench):
    """Each line holds the time that it was written. What the followers receive is parsed afterwards."""
    count, writes = 500, 1500
    script = (
        "import sys, time\n"
        "sys.stdin.readline()\n"
        f"for _ in range({writes}): time.sleep(0.01); sys.stdout.write(f'{{time.monotonic():<99}}\\n')\n"
    )
    command = ["jobtape", "run", "-q", "--job", "j", "--", sys.executable, "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        wait_for(lambda: any(bench.store.glob("jobs/*/tasks/*/*/start.json")))
        with running_server() as server, selectors.DefaultSelector() as selector:
            request = f"GET /api/v1/events?ref=j HTTP/1.0\r\nHost: localhost\r\nAuthorization: Bearer {server.token}"
            arrivals = [[] for _ in range(count)]
            for own in arrivals:
                follower = socket.create_connection(("127.0.0.1", server.port))
                follower.sendall(f"{request}\r\n\r\n".encode())
                follower.recv(1)
                selector.register(follower, selectors.EVENT_READ, own)
            run.stdin.close()
            while selector.get_map():
                for key, _ in selector.select():
                    if data := key.fileobj.recv(MIB):
                        key.data.append((time.monotonic(), data))
                    else:
                        selector.unregister(key.fileobj).fileobj.close()
    written, whole, delays = subprocess.check_output(["jobtape", "logs", "j"]), 0, []
    for own in arrivals:
        chunks = list(_chunks_in(own))
        whole += b"".join(data for _, data in chunks) == written
        delays += [arrived - float(line) for arrived, data in chunks for line in data.splitlines()]
    p95_ms = statistics.quantiles(delays, n=20)[-1] * 1000
    measured = f"{whole} got every byte; p95 {p95_ms:.0f} ms"
    yield row(f"{count} followers, 100 lines a second", measured, "all; ≤ 250 ms", whole == count and p95_ms <= 250)


def _chunks_in(arrivals):
    rest = b""
    for arrived, data in arrivals:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: "):
                yield arrived, base64.b64decode(json.loads(line[6:])["data"])


@benchmark("chromium")
def page_memory(bench):
    """An hour of 3,000 lines a second, in a minute. Floods make the page leap, and trickles make it slide."""
    rounds, trickles = 32, 15
    command = ["jobtape", "run", "-q", "--job", "j", "--", "cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0) as run:
        wait_for(lambda: any(bench.store.glob("jobs/*/tasks/*/*/start.json")))
        with running_server() as server, chromium() as browser, open(bench.text, "rb") as text:
            page, samples = browser.new_page(), []
            page.goto(f"{server.url}#tape=j")
            for _ in range(rounds):
                flood = text.read(GIB // rounds)
                run.stdin.write(flood[: -trickles * 8000])
                for left in range(trickles, 0, -1):
                    run.stdin.write(flood[-left * 8000 :][:8000])
                    time.sleep(0.1)
                samples.append(_memory_of(page))
            run.stdin.close()
            page.get_by_text("End of log").wait_for()
    early, late = samples[rounds // 4 : rounds // 2], samples[-rounds // 4 :]
    for index, name in enumerate(("script heap", "whole process")):
        before, after = (statistics.median(sample[index] for sample in part) / MIB for part in (early, late))
        measured = f"{before:.1f} MiB in its second quarter, {after:.1f} in its last"
        yield row(f"The page following 1 GiB: {name}", measured, "flat: ≤ 1.2x", after <= 1.2 * before)


def _memory_of(page):
    """After a collection: the heap, and the resident memory of the largest renderer."""
    tools = page.context.new_cdp_session(page)
    tools.send("HeapProfiler.collectGarbage")
    heap = tools.send("Runtime.getHeapUsage")["usedSize"]
    tools.detach()
    processes = page.context.browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
    return heap, max(psutil.Process(one["id"]).memory_info().rss for one in processes if one["type"] == "renderer")
