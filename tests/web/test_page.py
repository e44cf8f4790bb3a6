"""The page, in a real browser."""

import contextlib
import datetime
import os
import re
import signal
import sys
from pathlib import Path

import bars
import pytest
from scenes import gpu_task, hang, ranks_of, stand_in_slurm
from serving import chromium, pack_job, serve
from stores import OTHER_HOST, Cat, Mock, kill_all, own_authority, wait_until_announced
from support import JOBTAPE, needs, needs_linux, needs_root, numbered_lines, python, wait_for
from tapes import Taping, record

from jobtape._base.units import GIB, SECOND_US, now_us
from jobtape._format.records import Placement, ResourceUsage, Sample

expect = pytest.importorskip("playwright.sync_api", reason="needs Playwright").expect
expect.set_options(timeout=30_000)
pytestmark = [pytest.mark.slow, needs("chromium")]

_NOT_LOADED = re.compile("Failed to load resource|Refused to apply style .* MIME type")
_MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def viewer(monkeypatch, request, tmp_path):
    """Its PATH has only the folder `bin`, so that it asks no scheduler of this host."""
    (tmp_path / "bin").mkdir()
    if "s3" in request.fixturenames:
        request.getfixturevalue("s3")
    else:
        monkeypatch.delenv("JOBTAPE_STORE")
    viewer = serve(program=JOBTAPE, env=os.environ | {"PATH": str(tmp_path / "bin")})
    yield viewer
    viewer.stop()


@pytest.fixture
def page(browser, viewer):
    """Any fault in a script, breach of the policy or outside request fails the test."""
    with browser.new_context(timezone_id="UTC", ignore_https_errors=True) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda note: _NOT_LOADED.search(note.text) or faults.append(note.text))
        page.on("request", lambda request: "://127.0.0.1:" in request.url[:18] or faults.append(request.url))
        yield page
    assert not faults


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def enter(page, key, text):
    press(page, key)
    page.keyboard.type(text)
    press(page, "Enter")


def line(page, text):
    return page.locator(".row .text").get_by_text(text, exact=True)


def numbers(page):
    return list(map(int, page.locator(".row .text").all_text_contents()))


def expect_screen(page, writes):
    wanted = bars.in_terminal(writes)
    with contextlib.suppress(AssertionError, TimeoutError, pytest.fail.Exception):
        wait_for(lambda: bars.trimmed(page.locator(".row .text").all_text_contents()) == wanted)
    assert bars.trimmed(page.locator(".row .text").all_text_contents()) == wanted


def column(page, number):
    return page.locator(f"tbody td:nth-child({number})")


def test_jobs_appear_as_they_run_and_names_stay_text(page, viewer):
    page.goto(viewer.url)
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    assert viewer.token not in page.url
    record("fine")
    record(_MARKUP, _MARKUP, _MARKUP.encode() + b"\n", "failed", command=[_MARKUP], host=_MARKUP)
    expect(page.locator("tbody b")).to_have_text([_MARKUP, "fine"])
    page.get_by_role("button", name="succeeded").click()
    expect(page.locator("tbody b")).to_have_text(["fine"])
    enter(page, "/", "img")
    expect(page.get_by_text("No job matches")).to_be_visible()
    page.get_by_text("Show all jobs").click()
    expect(page.locator("tbody tr")).to_have_count(2)
    press(page, "j", "Enter")
    expect(line(page, _MARKUP)).to_be_visible()
    press(page, "q")
    expect(page.locator(".tasks tbody b")).to_have_text(_MARKUP)
    press(page, "2")
    expect(page.locator(".hosts tbody b").first).to_have_text(_MARKUP)
    press(page, "j", "Enter")
    expect(page.locator(".failures tbody b")).to_have_text(f"{_MARKUP}/{_MARKUP}")
    assert page.locator("main img").count() == 0


def test_the_first_page_says_what_needs_attention_and_why(page, viewer, tmp_path):
    stand_in_slurm(tmp_path / "bin", _MARKUP, f"{_MARKUP}\nsh: 1: conda: not found\n")
    record("old", output=b"MemoryError\n", state="failed", age_s=5 * 86400)
    for job in ("a", "b"):
        record(job, output=b"saving\nOSError: No space left on device\n", state="failed")
    record("fine")
    hang(ranks_of("train"))
    page.goto(viewer.url)
    expect(page.get_by_role("heading", name="4 jobs need attention")).to_be_visible()
    expect(page.locator(".attention .tag")).to_have_text(["hang", "disk-full", "missing-executable"])
    expect(page.locator(".attention li").nth(3)).to_contain_text(f"slurm:4711{_MARKUP}not recorded")
    expect(page.locator("tbody tr", has_text="train")).to_contain_text("hang")
    page.get_by_role("button", name="Week").click()
    expect(page.locator(".attention .tag").last).to_have_text("out-of-memory")
    assert page.locator("main img").count() == 0
    page.locator(".attention .tag", has_text="disk-full").click()
    page.locator(".attention a.quote", has_text="No space").click()
    expect(page.locator(".focus .text")).to_have_text("OSError: No space left on device")


def test_an_exception_has_its_place_unless_jobs_differ_in_it_and_has_no_advice(page, viewer):
    traceback = b"Traceback (most recent call last):\n  File \"a.py\", line %d, in f\nKeyError: 'lr'\n"
    record("j", output=traceback % 1, state="failed")
    for view in ("tape=j", "job=j", ""):
        page.goto("about:blank")
        page.goto(f"{viewer.url}#{view}")
        expect(page.locator(".finding h2")).to_have_text("exceptionKeyError: 'lr'in f (a.py:1)")
    expect(page.locator(".attention")).not_to_contain_text("Next:")
    record("k", output=traceback % 2, state="failed", command=["fit", "/a/long/path" * 12 + "/liver.bam"])
    record("l", output=traceback % 2, state="failed", command=["fit", "/a/long/path" * 12 + "/lung.bam"])
    page.get_by_role("button", name="Week").click()
    expect(page.locator(".finding h2")).to_have_text("exceptionKeyError: 'lr'")
    expect(page.locator(".attention").get_by_text("liver.bam", exact=True)).to_be_in_viewport(ratio=1)


def test_elapsed_times_and_names_are_those_of_ls(page, viewer, jt, tmp_path):
    hour_ago_us, named = now_us() - 3600 * SECOND_US, {"SLURM_JOB_NAME": "liver"}
    lost = Taping("lost", start={"time_us": hour_ago_us, "host": OTHER_HOST})
    for path in Path(viewer.get("server")["store"]).rglob("*"):  # Its heartbeat stopped, and it has no end.
        os.utime(path, (0, hour_ago_us / SECOND_US + 630.5))
    Taping("ended", start={"time_us": hour_ago_us}).finish(time_us=hour_ago_us + 119_700_000)
    record("named", placement=Placement("slurm", "7"), environment=named)
    jt(
        "map",
        "-d",
        "--job",
        "idle",
        "-j",
        "1",
        "--",
        "sleep",
        "{}",
        ":::",
        "1000",
        "2000",
        env=os.environ | {"IDLE": "1"},
    )
    wait_for(lambda: jt.json("ls", "idle")[0]["state"] == "running")
    kill_all(jt.processes(lambda process: "IDLE" in process.environ()))
    page.goto(viewer.url)
    expect(page.locator("tbody tr", has_text="no driver")).to_contain_text("2 pending")
    expect(page.locator("tbody tr", has_text="named")).to_contain_text("liver · test")
    page.clock.set_system_time(datetime.datetime.now() + datetime.timedelta(days=2))
    table = jt("ls", env=os.environ | {"PATH": str(tmp_path / "bin")}).stdout.decode()
    listed = {row.split()[0]: row.split()[4] for row in table.splitlines()}
    assert listed["ended"] == "1m59s" and listed["lost"] == "10m30s"
    for view in ("job=idle", "job=ended", "tape=ended", "job=lost", "tape=lost"):
        page.goto(f"{viewer.address}/#{view}")
        expect(page.locator(".facts").get_by_text(listed[view.split("=")[1]], exact=True)).to_be_visible()
    lost.die()


def test_a_failed_tape_opens_at_evidence_far_from_its_end(page, viewer, jt):
    taping = Taping(keep="4M").write(numbered_lines(900_000))
    jt("mark", "j", "loaded")
    taping.write(b"\r10%\r100%\n\x1b[31mRuntimeError: CUDA out of memory.\x1b[0m\n", "stderr")
    samples = tuple(Sample(now_us() + n * 10**6, n, n * GIB, 1) for n in range(1, 4))
    taping.tape.set_vitals(ResourceUsage(samples, peak_memory_bytes=3 * GIB, memory_limit_bytes=4 * GIB))
    taping.write(b"  at cleanup\n" * 5000, "stderr").finish("failed")
    page.goto(f"{viewer.url}#tape=j")
    expect(page.locator(".evidence")).to_contain_text("CUDA out of memory")
    for sight in (page.locator(".evidence .coloured"), line(page, "100%"), page.locator(".mark", has_text="loaded")):
        expect(sight).to_be_in_viewport()
    expect(page.get_by_text("limit 4 GiB")).to_be_visible()
    page.get_by_role("button", name="stderr").click()
    expect(page.locator(".stderr")).to_have_count(0)
    enter(page, ":", "50%")
    expect(page.locator(".gap")).to_contain_text("dropped to stay within --keep")
    press(page, "e")
    expect(page.locator(".evidence")).to_be_in_viewport()
    with page.expect_download() as download:
        page.get_by_role("link", name="stdout").click()
    assert download.value.path().stat().st_size == 4 << 20


@pytest.mark.parametrize("wraps", [True, False])
def test_evidence_and_matches_deep_in_a_long_line_come_into_view(page, viewer, wraps):
    filler = b"ab cd " * 2000
    record(output=filler + b"\x1b[31mCUDA out of memory\x1b[0m " + filler + b"needle " + filler * 3, state="failed")
    page.goto(f"{viewer.url}#tape=j")
    expect(page.locator(".evidence")).to_be_attached()
    if not wraps:
        press(page, "w", "e")
    expect(page.locator(".evidence .coloured")).to_be_in_viewport()
    enter(page, "/", "needle")
    expect(page.locator(".focus .match")).to_be_in_viewport()


def test_scrolling_searching_and_linking_in_a_long_log(page, viewer):
    record(output=numbered_lines(300_000))
    page.goto(f"{viewer.url}#tape=j")
    expect(line(page, "300000")).to_be_in_viewport()
    wait_for(lambda: press(page, "b") or numbers(page)[-1] < 299_000)
    held = numbers(page)
    assert held == list(range(held[0], held[-1] + 1)) and len(held) < 1200
    press(page, "g")
    expect(line(page, "1")).to_be_in_viewport()
    enter(page, "/", "23456")
    expect(page.locator(".focus .text")).to_have_text("23456")
    for key, found in [("n", "123456"), ("n", "223456"), ("N", "123456")]:
        press(page, key)
        expect(page.locator(".focus .text")).to_have_text(found)
    expect(page.locator(".verdict")).to_have_text("2 of 13")
    page.locator(".row", has_text="123460").locator(".time").click()
    page.reload()
    expect(page.locator(".focus .text")).to_have_text("123460")
    expect(page.locator(".focus")).to_be_in_viewport()
    enter(page, "/", "absent")
    expect(page.locator(".verdict")).to_have_text("No match")
    track = page.locator(".scrubber").bounding_box()
    page.mouse.click(track["x"] + 8, track["y"] + track["height"] * 0.75)
    wait_for(lambda: 220_000 < numbers(page)[0] < 240_000)


def test_following_redraws_bars_outruns_a_flood_and_stops_when_scrolled(page, viewer):
    taping = Taping()
    page.goto(f"{viewer.url}#tape=j")
    expect(page.get_by_text("No output yet")).to_be_visible()
    for written, shown in [
        (b"a 1\nb 1", ["a 1", "b 1"]),
        (b"\rb 2\n", ["a 1", "b 2"]),
        (b"\x1b[2Aa 3\n\nc\n", ["a 3", "b 2", "c"]),
    ]:
        taping.write(written)
        expect(page.locator(".row .text")).to_have_text(shown)
    taping.write(numbered_lines(200_000))
    expect(line(page, "200000")).to_be_in_viewport()
    press(page, "k")
    expect(page.get_by_role("button", name="Follow", exact=True)).to_be_visible()
    taping.write(numbered_lines(100, 200_001))
    expect(line(page, "200100")).to_be_attached()
    expect(line(page, "199990")).to_be_in_viewport()
    assert len(numbers(page)) < 1200
    press(page, "G")
    taping.write(b"last").finish()
    expect(page.get_by_text("End of log · succeeded")).to_be_in_viewport()
    expect(line(page, "last")).to_be_in_viewport()
    Taping().write(b"again\n")
    expect(page.get_by_role("link", name="Attempt 2")).to_be_visible()
    press(page, "]")
    expect(line(page, "again")).to_be_visible()


def test_a_bad_host_comes_first_among_many_tasks(page, viewer):
    now, error = now_us(), b"sh: 1: samtools: not found\n"
    fails = [number % 50 == 7 for number in range(5000)]
    pack_job("j", [(str(n), f"n{n % 50}", now + n, now + 10**6, 127 * bad, error * bad) for n, bad in enumerate(fails)])
    page.goto(f"{viewer.url}#job=j")
    expect(page.locator(".finding h2")).to_contain_text("samtools")
    expect(page.locator(".host").first).to_have_text(re.compile("^n7excluded100 of 100 failed$"))
    assert page.locator("main *").count() < 3000
    page.get_by_role("button", name="n7", exact=True).click()
    expect(page.locator("tbody b").nth(1)).to_have_text("57")
    page.locator(".host canvas").first.click(position={"x": 2, "y": 2})
    expect(page.locator(".evidence")).to_contain_text("samtools: not found")
    expect(page.locator("h1")).to_have_text("7")


def test_no_token_no_such_job_and_no_server_are_each_explained(page, viewer):
    record("sweep")
    page.emulate_media(color_scheme="dark")
    page.goto(f"{viewer.address}/?token=old#job=swep")
    expect(page.get_by_text("not this server's token")).to_be_visible()
    page.get_by_label("Token").fill(viewer.url)
    press(page, "Enter")
    expect(page.get_by_text("no such job: 'swep'; did you mean 'sweep'?")).to_be_visible()
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 17, 22)")
    press(page, "D", "1")
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")
    expect(page.locator("tbody b")).to_have_text("sweep")
    viewer.process.kill()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.locator("tbody b")).to_have_text("sweep")


@needs("openssl")
def test_under_the_prefix_of_an_https_proxy_that_adds_its_own_authorization(page, viewer):
    def answer(request):
        """It strips one prefix, and leaves the other on."""
        if not request.path.startswith(("/node/7", "/rnode/7")):
            return 404, b""
        path = re.sub("^/rnode/7/?", "/", request.path)
        headers = dict(request.headers) | {"Authorization": "Bearer the-portal's", "X-Forwarded-Proto": "https"}
        with viewer.ask(path, headers) as response:
            return response.status, response.read(), {k: v for k, v in response.getheaders() if k != "content-length"}

    record(output=b"through\n")
    with Mock(answer, own_authority()) as proxy:
        for prefix in ("/node/7", "/rnode/7"):
            page.goto(f"{proxy.url}{prefix}?token={viewer.token}#tape=j", wait_until="commit")
            expect(line(page, "through")).to_be_visible()
            assert page.url == f"{proxy.url}{prefix}/#tape=j"
            assert [(one["path"], one["secure"]) for one in page.context.cookies()] == [(prefix, True)]
            page.context.clear_cookies()
        page.reload()
        page.get_by_label("Token").fill(viewer.token)
        press(page, "Enter")
        expect(line(page, "through")).to_be_visible()
        page.close()


@pytest.mark.parametrize(("program", "options"), [(bars.nested_tqdm, []), (bars.rich_bars, ["--pty"])])
def test_real_bars_look_as_in_a_terminal_live_and_after_a_reload(page, viewer, jt, program, options):
    job = jt.start("run", "--job", "j", *options, "--", sys.executable, bars.__file__, program.__name__)
    wait_until_announced()
    page.goto(f"{viewer.url}#tape=j")
    writes = bars.writes_of(program)
    pauses = [at for at, write in enumerate(writes) if write is None]
    for at in pauses:
        expect_screen(page, writes[:at])
        if at == pauses[2]:
            page.reload()
            expect_screen(page, writes[:at])
        job.stdin.write(b"\n")
        job.stdin.flush()
    expect(page.get_by_text("End of log")).to_be_visible()
    expect_screen(page, writes)
    enter(page, "/", "loss 1")
    expect(page.locator(".focus .text")).to_have_text(re.compile("^loss 1"))


def test_bars_that_were_first_drawn_many_pages_ago_are_still_at_the_end(page, viewer):
    writes = list(filter(None, bars.writes_of(bars.nested_tqdm, steps=300)))[:-40]
    taping = Taping()
    for stream, data in writes:
        taping.write(data, stream)
    page.goto(f"{viewer.url}#tape=j")
    expect_screen(page, writes)


def test_going_to_a_share_or_a_time_before_midnight_and_counting_new_matches(page, viewer):
    midnight_us = int(datetime.datetime(2020, 3, 10, tzinfo=datetime.UTC).timestamp()) * SECOND_US
    taping = Taping("old", start={"time_us": midnight_us - 180 * SECOND_US})
    for part in range(4):
        lines = numbered_lines(10_000, 100_000 + part * 10_000)
        taping.write(lines, "stderr" if part < 2 else "stdout", midnight_us + (part - 3) * 60 * SECOND_US)
    taping.finish(time_us=midnight_us + 60 * SECOND_US)
    page.goto(f"{viewer.url}#tape=old")
    expect(line(page, "139999")).to_be_in_viewport()
    enter(page, ":", "23:59")
    expect(page.locator(".focus .text")).to_have_text("120000")
    enter(page, ":", "25%")
    expect(page.locator("footer")).to_contain_text(re.compile("^2[45]%"))
    assert 109_500 < numbers(page)[0] < 110_100
    live = Taping().write(b"hit 1\nhit 2")
    page.goto(f"{viewer.address}/#tape=j")
    expect(line(page, "hit 2")).to_be_visible()
    enter(page, "/", "hit")
    expect(page.locator(".verdict")).to_have_text("1 of 2")
    live.write(b"!\nmiss\nhit 3\n")
    expect(page.locator(".verdict")).to_have_text("1 of 3")


def test_many_watched_files_are_told_apart_and_picked_from_a_list(page, viewer):
    taping = Taping()
    for rank in range(30):
        taping.write(b"from %d\n" % rank, f"file:logs/rank{rank}/out.log")
    taping.finish()
    page.goto(f"{viewer.url}#tape=j")
    expect(page.locator(".row .file")).to_have_text([f"rank{rank}/out.log" for rank in range(30)])
    assert page.locator(".tools").bounding_box()["height"] < 60
    page.get_by_role("button", name="30 of 30 files").click()
    page.keyboard.type("rank1")
    expect(page.locator(".files label")).to_have_count(11)
    page.get_by_role("button", name="Only these").click()
    page.get_by_label("rank1/out.log").uncheck()
    expect(page.locator(".row .text")).to_have_text([f"from {rank}" for rank in range(10, 20)])


def test_a_table_is_sorted_by_a_picked_column_and_back_returns_to_the_row(page, viewer):
    now, name = now_us(), "compute-highmem-infiniband-rack12-node{}.cluster.example.org"
    results = [b"acc=%d %b\n" % (n * 7 % 200, _MARKUP.encode()) for n in range(200)]
    pack_job("j", [(str(n), name.format(n % 3), now, now + 9000, 0, text) for n, text in enumerate(results)])
    page.goto(f"{viewer.url}#job=j")
    # Although the name is too long, the part that differs has room.
    assert (cell := column(page, 5).first).bounding_box()["width"] < 8 * len(name)
    assert cell.get_by_text(re.compile("^node0")).bounding_box()["width"] > 80
    enter(page, "p", "acc=(")
    expect(page.get_by_role("alert")).to_contain_text("bad pattern")
    page.keyboard.type(r"?P<acc>\d+) (?P<rest>.*)")
    press(page, "Enter")
    expect(column(page, 4).first).to_have_text(_MARKUP)
    for first in ("0", "199"):
        page.get_by_role("button", name="acc", exact=True).click()
        expect(page.locator("th[aria-sort]")).to_be_attached()
        expect(column(page, 3).first).to_have_text(first)
    page.get_by_role("button", name="Show more").click()
    (row := page.locator("tbody tr").nth(150)).scroll_into_view_if_needed()
    top = row.bounding_box()["y"]
    row.click()
    expect(line(page, f"acc=49 {_MARKUP}")).to_be_visible()
    page.go_back()
    expect(page.locator(".usage canvas").first).to_be_attached()
    expect(row).to_be_in_viewport()
    wait_for(lambda: abs(row.bounding_box()["y"] - top) < 2)
    assert page.locator("main img").count() == 0


def test_a_hang_shows_its_stacks_and_a_slow_click_on_a_running_row_is_not_lost(page, viewer):
    ranks = ranks_of("j")
    page.goto(f"{viewer.url}#job=j")
    expect(page.locator(".facts")).to_contain_text("quiet for 15m")
    hang(ranks, _MARKUP)
    expect(page.locator(".finding h2")).to_contain_text(f"rank 2 on n2 waits in {_MARKUP} (data.py:41)")
    expect(page.locator(".stacks .source b")).to_have_text([re.compile("^rank 2 "), re.compile("wait in all_reduce")])
    page.locator("tbody b").nth(2).hover()
    with page.expect_response(re.compile("/api/v1/")):
        page.mouse.down()
    page.wait_for_timeout(1200)  # The row's elapsed time changes each second.
    page.mouse.up()
    expect(page.locator("h1")).to_have_text("rank2")
    expect(page.locator(".stacks mark")).to_have_text(f"{_MARKUP} (data.py:41)")


def test_use_is_plotted_over_tasks_and_leads_to_a_tapes_gpus(page, viewer):
    for task, gib in {"a": 2, "b": 9, "c": 4}.items():
        gpu_task("j", task, gib)
    page.goto(f"{viewer.url}#job=j")
    expect(page.locator(".usage")).to_contain_text("idle GPUs: 3 of 6")
    memory = page.get_by_role("img", name="Memory: median 4 GiB, p95 9 GiB, peak 9 GiB")
    box = wait_for(memory.bounding_box)  # A plot has none while it is being redrawn.
    memory.click(position={"x": box["width"] - 5, "y": 50})
    expect(page.locator("h1")).to_have_text("b")
    for name in ("GPU 0: mean 84%", "GPU 3: mean 0%", "GPU memory: peak 6 GiB of 80 GiB"):
        expect(page.get_by_role("img", name=name)).to_be_attached()
    expect(page.get_by_text("Xid 13")).to_be_attached()


def test_a_job_on_another_host_is_followed_through_a_folder(page, viewer, jt):
    job = Cat(jt, "--spool", jt.folder / "far", exit_code=1, is_far=True)
    job.say_and_await_shipping(b"first\n")
    page.goto(f"{viewer.url}#tape=j")
    expect(line(page, "first")).to_be_visible()
    job.say(b"OSError: No space left on device\n")
    assert job.end() == 1
    expect(page.locator(".evidence")).to_contain_text("No space left")
    page.get_by_role("link", name=OTHER_HOST).click()
    expect(page.locator(".failures .tag")).to_have_text("disk-full")


def test_a_bucket_is_listed_followed_and_searched(page, viewer, s3):
    taping = Taping(start={"host": OTHER_HOST}).write(numbered_lines(3000)).ship()
    page.goto(viewer.url)
    page.locator("tbody b").click()
    expect(line(page, "3000")).to_be_in_viewport()
    taping.write(b"MemoryError\n").finish("failed")
    expect(page.locator(".finding .tag")).to_have_text("out-of-memory")
    enter(page, "/", "1234")
    expect(page.locator(".focus .text")).to_have_text("1234")


@needs_linux
@needs_root
def test_a_real_out_of_memory_kill_is_plotted_up_to_its_peak(page, viewer, jt, small_cgroup):
    def enter_cgroup():
        (small_cgroup / "cgroup.procs").write_text("0")

    grow = "import time\nheld = []\nwhile True: held.append(b'x' * (4 << 20)); time.sleep(0.08)"
    jt("run", "--job", "j", "--", *python(grow), preexec_fn=enter_cgroup, status=-signal.SIGKILL)
    page.goto(f"{viewer.url}#tape=j")
    expect(page.locator(".finding .tag")).to_have_text("out-of-memory")
    assert page.locator(".finding").text_content().count(page.locator(".finding .summary").text_content()) == 1
    plot = page.locator(".plot", has_text="limit 128 MiB")
    peak = re.search(r"peak (.*) of", plot.locator(".pair").first.text_content())[1]
    plot.locator("svg").hover(position={"x": plot.locator("svg").bounding_box()["width"] - 1, "y": 40})
    expect(plot).to_contain_text(f"{peak} at")
    assert float(peak.removesuffix(" MiB")) > 64
