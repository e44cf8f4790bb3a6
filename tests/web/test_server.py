"""The HTTP API and its guards, on a real server. The tests share one, and each has jobs of its own."""

import base64
import contextlib
import itertools
import json
import os
import signal
import socket

import pytest
from scenes import gpu_task, hang, ranks_of
from serving import events_in, pack_job, serve
from support import JOBTAPE, numbered_lines, wait_for
from tapes import Taping, record
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from jobtape._base.units import now_us
from jobtape._format.records import Placement
from jobtape._web import limits

_OURS = (
    "server jobs review job tasks overview nodes failures usage stacks findings tape read lines search events download"
)
_ROUTES = [
    *(f"/api/v1/{name}" for name in _OURS.split()),
    "/api/version",
    "/api/jobs/",
    "/api/jobs/j",
    "/api/jobs/j/logs",
]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    environment = {"XDG_DATA_HOME": str(folder), "XDG_CONFIG_HOME": str(folder), "PATH": str(folder)}
    server = serve("--allow-host", "portal.example", program=JOBTAPE, env=environment)
    assert server.get("jobs") == {"jobs": [], "next": None, "unread": 0}
    yield server, folder / "jobtape"
    server.process.kill()
    assert b"Traceback" not in server.process.communicate()[1]


@pytest.fixture
def server(running, isolated, monkeypatch):
    monkeypatch.setenv("JOBTAPE_STORE", str(running[1]))
    return running[0]


def tail_of(server, job, **options):
    options = {"additional_headers": server.bearer, "proxy": None} | options
    return connect(f"ws://127.0.0.1:{server.port}/api/jobs/{job}/logs/tail", **options)


def data_of(chunks):
    return b"".join(base64.b64decode(chunk["data"]) for chunk in chunks)


def test_every_route_with_data_needs_the_token(server):
    for path in _ROUTES:
        assert server.ask(path).status == server.ask(f"{path}?token={server.token}").status == 401
        assert server.ask(path, {"Authorization": "Bearer wrong"}).status == 403
    with pytest.raises(InvalidStatus, match="401"):
        tail_of(server, "j", additional_headers={})


def test_the_printed_url_sets_a_cookie_that_is_not_the_token(server):
    refused = server.ask("/?token=wrong")
    assert (refused.status, refused.getheader("set-cookie")) == (403, None)
    accepted = server.ask(f"/prefix/?token={server.token}")
    cookie, *attributes = accepted.getheader("set-cookie").split("; ")
    assert (accepted.status, accepted.getheader("location"), attributes) == (303, "./", ["HttpOnly", "SameSite=Strict"])
    assert server.token not in cookie
    assert server.ask("/prefix/api/v1/jobs", {"Cookie": f"other=1; {cookie}"}).status == 200
    assert server.ask("/api/v1/jobs", {"Cookie": cookie[:-1]}).status == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9999", "Origin": "http://localhost:9999"}, 200),
        ({"Host": "[::1]:80"}, 200),
        ({"Host": "Portal.example"}, 200),
        ({"Origin": "https://portal.example"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "[bad"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
    ],
)
def test_host_and_origin_are_checked(server, headers, status):
    response = server.open("jobs", headers)
    assert response.status == status
    assert "default-src 'none'" in response.getheader("content-security-policy")


def test_a_socket_from_another_origin_is_refused(server):
    with pytest.raises(InvalidStatus, match="403"):
        tail_of(server, "j", origin="http://other.example")


def test_nothing_can_be_changed(server):
    asks = [
        "POST /api/jobs/",
        "POST /api/jobs/j/stop",
        "DELETE /api/jobs/j",
        "GET /api/packages/gcs/x",
        "PUT /api/v1/job",
    ]
    for method, path in map(str.split, asks):
        response = server.ask(path, server.bearer, method)
        assert response.status == 405 and b"read-only" in response.read()


def test_no_path_leaves_the_store(server, tmp_path):
    (tmp_path / "private.log").write_text("Segmentation fault\n")
    record("paths")
    for path in ("/page/../app.py", "/page/..%2Fapp.py", "/page/..", "/app.py"):
        assert server.ask(path).status == 404
    assert server.open("findings", ref=str(tmp_path / "private.log")).status == 400
    assert server.open("findings", ref=f"..{tmp_path}/private.log").status == 404
    assert server.open("download", ref="paths", stream=f"file:{tmp_path}/private.log").status == 404


def test_a_wrong_request_gets_one_line(server):
    record("wrong")
    for route, query, status, message in [
        ("read", {}, 400, "the parameter ref is missing"),
        ("read", {"ref": "wrong", "cursor": -1}, 400, "cursor must be a whole number, not '-1'"),
        ("read", {"ref": "wrong", "max_bytes": 1 << 30}, 400, "max_bytes must be from 1 to 8388608"),
        ("read", {"ref": "wrong", "stream": ["stdout", "stderr"]}, 400, "stream can be given only once"),
        ("read", {"ref": "wrong", "curser": 1}, 400, "did you mean 'cursor'?"),
        ("read", {"ref": "wrongs"}, 404, "no such job: 'wrongs'; did you mean 'wrong'"),
        ("findings", {"ref": "wrong/t@2"}, 404, "there is 1 attempt"),
        ("lines", {"ref": "wrong", "after": "1"}, 400, "a cursor for each of stdout, stderr"),
        ("search", {"ref": "wrong", "q": "(", "regex": 1}, 400, "bad pattern '(': a ( is never closed"),
        ("search", {"ref": "wrong", "q": "(?i)(", "regex": 1}, 400, "bad pattern: missing ): (?i)("),
        ("search", {"ref": "wrong", "q": r"(a+)+\1b", "regex": 1}, 400, "bad pattern: invalid escape sequence"),
        ("search", {"ref": "wrong", "q": "x" * 1001}, 400, "1000 characters"),
        ("jobs", {"state": "done"}, 400, "there is no state 'done'"),
        ("jbs", {}, 404, "did you mean 'jobs'"),
    ]:
        assert message in server.get(route, status, **query)["error"]


def test_jobs_are_paged_and_filtered(server):
    for number in range(5):
        record(f"Paged {number}", state="failed" if number % 2 else "succeeded")
    record("Paged 1", "again")
    pages = [server.get("jobs", q="paged", limit=2)]
    while pages[-1]["next"]:
        pages.append(server.get("jobs", q="paged", limit=2, after=pages[-1]["next"]))
    assert [job["job"][-1] for page in pages for job in page["jobs"]] == list("14320")
    assert [job["job"] for job in server.get("jobs", q="3 PAGED", state="failed")["jobs"]] == ["Paged 3"]


def test_a_job_with_a_bad_host(server, jt):
    now, error = now_us(), b"loading\n\nsh: 1: samtools: not found\n"
    bad = [(f"s{n}", "n2", now + n, now + 9000, 127, error) for n in range(4)]
    pack_job("hosts", bad + [(f"s{n}", "n1", now + 10_000, now + 20_000, 0, b"") for n in range(1, 9)])
    assert server.get("job", job="hosts")["counts"] == {"failed": 1, "succeeded": 8}
    first = server.get("tasks", job="hosts", host="n2", limit=3)
    rest = server.get("tasks", job="hosts", host="n2", after=first["next"])
    assert [task["task"] for task in first["tasks"] + rest["tasks"]] == ["s0", "s1", "s2", "s3"] and not rest["next"]
    overview = server.get("overview", job="hosts")
    assert overview["tasks"]["attempts"] == [1, 2, 2, 2, 1, 1, 1, 1, 1]
    assert [overview["hosts"][host] for host in overview["attempts"]["host"][:3]] == ["n2", "n2", "n1"]
    assert server.get("nodes", job="hosts")["nodes"] == jt.json("nodes", "hosts")
    findings = server.get("findings", ref="hosts")["findings"]
    assert [(one["cause"], one["recovered"]) for one in findings] == [
        ("missing-executable", no) for no in (False, True)
    ]
    evidence = findings[0]["evidence"][0]
    assert (evidence["stream"], evidence["cursor"]) == ("stderr", error.index(b"sh:"))
    assert server.get("tape", ref=evidence["ref"])["task"] == "s0"
    assert server.get("findings", ref="hosts/s1@1")["findings"][0]["recovered"]
    assert server.get("findings", ref="hosts/s1@2")["findings"] == []


def test_a_host_leads_to_its_failures_although_their_retries_succeeded(server):
    now = now_us()
    tried = [("a", "h7", now, now + 10, 0, b""), ("b", "h7", now, now + 10, 127, b"sh: 1: bwa: not found\n")]
    pack_job("retried", [*tried, ("b", "h8", now + 20, now + 30, 0, b"")])
    assert [(one["task"], one["on_host"]) for one in server.get("tasks", job="retried", host="h7")["tasks"]] == [
        ("b", 1),
        ("a", 1),
    ]
    assert [one["task"] for one in server.get("tasks", job="retried", host="h7", state="failed")["tasks"]] == ["b"]
    (failure,) = server.get("failures", host="h7")["failures"]
    assert (failure["cause"], server.get("tape", ref=failure["ref"])["attempt"]) == ("missing-executable", 1)
    assert server.get("failures", host="h8") == {"failures": [], "count": 0}


def test_tasks_and_jobs_are_found_by_their_values_and_exact_matches_come_first(server):
    for task, seed in [("142", "30"), ("7", "42"), ("9", "3"), ("42", "1")]:
        record("grid", task, values={"lr": "0.01", "seed": seed}, command=["fit", f"--shard=part{task}"])

    def found(text):
        return [one["task"] for one in server.get("tasks", job="grid", q=text)["tasks"]]

    assert (found("42"), found("lr=0.01 seed=3"), found("seed")) == (["42", "7", "142"], ["9", "142"], [])
    for text in ("part42", "grid seed=30"):
        assert [job["job"] for job in server.get("jobs", q=text)["jobs"]] == ["grid"]


def test_tasks_are_picked_and_sorted_as_ls_does_it(server, jt):
    now = now_us()
    pack_job("picked", [(f"t{n}", "n1", now, now + 9, 0, b"host=%d\n" % (n * 3 % 11)) for n in range(1, 6)])
    query = {"job": "picked", "pick": r"host=(\d+)", "sort": "-host", "limit": 3}
    first = server.get("tasks", **query)
    tasks = first["tasks"] + server.get("tasks", **query, after=first["next"])["tasks"]
    listed = jt.json("ls", "picked", "--pick", query["pick"], "--sort", "-host")
    assert [(one["task"], one["picked"]) for one in tasks] == [(one["task"], one["picked"]) for one in listed]
    assert [one["sort"] for one in first["columns"] if one["name"] in ("host", "sample")] == ["_host", "sample", "host"]
    assert "no such column" in server.get("tasks", 400, job="picked", sort="acc")["error"]
    assert "16 times" in server.get("tasks", 400, job="picked", pick=["a"] * 17)["error"]


def test_a_review_groups_the_failures_of_some_time_by_cause(server):
    for job, age_s in {"review old": 7200, "review a": 0, "review b": 0}.items():
        record(job, output=b"sh: 1: reviewer: not found\n", state="failed", age_s=age_s)
    (cause,) = (one for one in server.get("review", since="1h")["causes"] if "reviewer" in one["summary"])
    assert [one["job"] for one in cause["jobs"]] == ["review b", "review a"]
    assert "soon" in server.get("review", 400, since="soon")["error"]


def test_usage_is_that_of_the_command_with_each_tasks_own(server, jt):
    gpu_task("used", "a", 2)
    gpu_task("used", "b", 6)
    usage, printed = server.get("usage", job="used"), jt.json("usage", "used")
    assert {name: usage[name] for name in printed} == printed and usage["options"].startswith("--mem 7680M")
    assert (usage["each"]["memory_bytes"], usage["each"]["gpu_percent"]) == ([2 << 30, 6 << 30], [[84, 0]] * 2)


def test_a_running_job_that_hangs_has_a_finding_and_stacks(server):
    ranks = ranks_of("hung")
    assert server.get("findings", ref="hung")["findings"] == []
    assert server.get("tape", ref="hung/rank0")["quiet_s"] >= 900
    hang(ranks)
    (finding,) = wait_for(lambda: server.get("findings", ref="hung")["findings"])
    assert (finding["cause"], finding["tasks"]) == ("hang", ["rank2"])
    assert [bool(one["ref"]) for one in finding["evidence"][:2]] == [True, False]
    stacks = server.get("stacks", ref="hung")
    assert stacks["hung"] and [group["tasks"] for group in stacks["groups"]] == [["rank2"], ["rank0", "rank1", "rank3"]]
    assert [group["tasks"] for group in server.get("stacks", ref="hung/rank0@1")["groups"]] == [["rank0"]]


def test_a_hang_that_still_holds_its_nodes_comes_before_commoner_causes(jt, monkeypatch):
    monkeypatch.setenv("PATH", "")
    for job in "ab":
        record(job, state="failed")
    ranks = ranks_of("hung")
    hang(ranks)
    assert [(one["cause"], len(one["jobs"])) for one in jt.json("why", "--since", "1h")["causes"]] == [
        ("hang", 1),
        ("unknown", 2),
    ]


def test_findings_take_a_bare_attempt_id(server):
    record("bare", state="failed")
    by_id = server.get("findings", ref="@" + server.get("tape", ref="bare")["id"])
    assert by_id["findings"] and by_id == server.get("findings", ref="bare")


def test_evidence_is_placed_at_the_match_in_a_long_line_and_nowhere_if_no_stream_has_it(server):
    output = ("é " * 20_000 + "CUDA out of memory " + "x " * 20_000).encode()
    record("long line", output=output, state="failed")
    quoted, ending = server.get("findings", ref="long line")["findings"][0]["evidence"]
    assert quoted["stream"] == "stdout" and abs(quoted["cursor"] - output.index(b"CUDA")) < 10
    assert (ending["stream"], ending["cursor"]) == (None, None)


def test_a_batch_has_tasks_with_no_attempt_yet(server, jt):
    jt("map", "-d", "--job", "batch", "-j", "1", "--", "sleep", "{}", ":::", "1000", "2000")
    wait_for(lambda: server.get("job", job="batch")["counts"] == {"running": 1, "pending": 1})
    (pending,) = server.get("tasks", job="batch", q="2000")["tasks"]
    assert (pending["state"], pending["attempts"]) == ("pending", [])
    assert server.get("overview", job="batch")["attempts"]["end_ms"] == [None]
    assert server.get("findings", ref="batch")["findings"] == []
    assert "has had no attempt: it is pending" in server.get("tape", 404, ref="batch/2")["error"]
    assert "has 2 tasks; name one" in server.get("lines", 400, ref="batch")["error"]


def test_downloads_skip_gaps_and_take_ranges(server):
    text = numbered_lines(5000)
    Taping("gap", keep="8K", segment_size=1000).write(text).finish()
    held, whole = text[:4096] + text[-4096:], server.open("download", ref="gap")
    assert whole.read() == held and whole.getheader("jobtape-gaps") == f"4096-{len(text) - 4096}"
    for asked, wanted in {"4000-4199": held[4000:4200], "8000-": held[8000:], "-5": held[-5:], "0-99999": held}.items():
        part = server.open("download", {"Range": f"bytes={asked}", "If-Range": whole.getheader("etag")}, ref="gap")
        assert (part.status, part.read()) == (206, wanted)
    assert server.open("download", {"Range": "bytes=8192-"}, ref="gap").status == 416
    assert server.open("download", {"Range": "bytes=5-", "If-Range": '"old"'}, ref="gap").read() == held
    chunk = server.get("read", ref="gap", cursor=5000, max_bytes=3)
    assert (chunk["skipped"], data_of([chunk])) == (len(text) - 4096 - 5000, text[-4096:][:3])
    assert data_of(chunk for _, chunk in events_in(server.open("events", ref="gap"))) == held


def test_followers_get_every_byte_and_resume_by_cursor(server):
    taping = Taping("live").write(b"early \xff\n")
    stays, leaves = (events_in(server.open("events", ref="live")) for _ in range(2))
    (_, first), (cursor, _) = next(stays), next(leaves)
    leaves.close()
    taping.write(b"later\n")
    assert data_of([first, next(stays)[1]]) == b"early \xff\nlater\n"
    resumed = events_in(server.open("events", {"Last-Event-ID": str(cursor)}, ref="live"))
    taping.write(b"end").finish()
    rest = [chunk for _, chunk in resumed]
    assert data_of(rest) == b"later\nend" and rest[-1]["done"]
    assert data_of(chunk for _, chunk in stays) == b"end"
    assert server.open("events", {"Last-Event-ID": str(rest[-1]["cursor"])}, ref="live").status == 204


def test_a_stalled_follower_holds_up_no_one_and_loses_nothing(server):
    taping, block = Taping("stall"), os.urandom(1 << 20)
    stalled, brisk = (events_in(server.open("events", ref="stall")) for _ in range(2))
    for count in range(1, 17):  # More than a socket and the feed can hold.
        taping.write(block)
        assert any(cursor == count << 20 for cursor, _ in brisk)
    taping.finish()
    assert data_of(chunk for _, chunk in stalled) == block * 16


def test_past_the_limit_a_client_is_told_and_a_leaver_frees_its_slot(server):
    Taping("many").write(b"x\n")
    with contextlib.ExitStack() as sockets:
        for _ in range(limits.TRANSFERS):
            sockets.enter_context(tail_of(server, "many"))
        assert "try again later" in server.get("download", 429, ref="many")["error"]
        assert server.get("read", ref="many")["cursor"] == 2
    wait_for(lambda: server.open("download", ref="many").status == 200)


def test_rays_routes_across_rotation_and_invalid_bytes(server):
    placed = {"placement": Placement("ray", "raysubmit_1")}
    taping = Taping("named", start=placed, segment_size=4).write(b"caf\xc3\xa9 \xff\n\xe2\x82")

    def details():
        return json.load(server.ask("/api/jobs/raysubmit_1", server.bearer))

    assert details()["status"] == "RUNNING"
    with tail_of(server, "raysubmit_1") as tail:
        first = tail.recv()
        taping.write(b"\xac\n").finish("failed")
        assert "".join(itertools.chain([first], tail)) == "café \ufffd\n€\n"
    assert (details()["status"], details()["driver_exit_code"], tail.close_code) == ("FAILED", 1, 1000)
    assert json.load(server.ask("/api/jobs/named/logs", server.bearer)) == {"logs": "café \ufffd\n€\n"}
    missing = server.ask("/api/jobs/nothing", server.bearer)
    assert (missing.status, missing.read()) == (404, b"Job nothing does not exist\n")


@pytest.mark.slow
def test_an_export_is_served_and_a_store_that_is_away_is_waited_for(jt, tmp_path):
    record("done", state="failed")
    jt("export", "done", "-o", tmp_path / "done.zip")
    taping, store = Taping("going").write(b"x").ship(), os.environ["JOBTAPE_STORE"]
    with contextlib.ExitStack() as servers:
        servers.callback((export := serve("--store", tmp_path / "done.zip", program=JOBTAPE)).stop)
        servers.callback((server := serve(program=JOBTAPE)).stop)
        assert export.open("download", ref="done").read() == b"output\n"
        assert export.get("findings", ref="done")["findings"][0]["tasks"] == ["t"]
        follower = events_in(server.open("events", ref="going"))
        os.rename(store, tmp_path / "away")
        assert "cannot read the store" in server.get("jobs", 503)["error"]
        os.rename(tmp_path / "away", store)
        taping.write(b"y").finish()
        assert data_of(chunk for _, chunk in follower) == b"xy"
        assert len(server.get("jobs")["jobs"]) == 2


def test_ctrl_c_ends_the_server_under_a_follower(monkeypatch, jt):
    monkeypatch.setenv("JOBTAPE_TOKEN", "a&b")
    Taping().write(b"x")
    server = serve(program=JOBTAPE)
    assert server.url == f"http://127.0.0.1:{server.port}/?token=a%26b"
    follower = events_in(server.open("events", ref="j"))
    assert next(follower)[0] == 1
    server.process.send_signal(signal.SIGINT)
    assert server.process.communicate()[1].count(b"\n") == 1 and server.process.returncode == -signal.SIGINT
    follower.close()


def test_a_port_in_use_is_one_line(jt):
    record()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert jt.error("serve", "--port", port).endswith(f"127.0.0.1 port {port}: Address already in use")
