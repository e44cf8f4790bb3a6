"""The page, in a real browser."""

import contextlib
import http.client
import http.server
import re
import threading

import pytest
from serving import chromium, pack_job, serve
from support import JOBTAPE, needs, numbered_lines, wait_for
from tapes import Taping, record

from jobtape._base.units import GIB, now_us
from jobtape._format.records import ResourceUsage, Sample

expect = pytest.importorskip("playwright.sync_api", reason="needs Playwright").expect
expect.set_options(timeout=30_000)
pytestmark = [pytest.mark.slow, needs("chromium")]

_MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.delenv("JOBTAPE_STORE")
    server = serve(program=JOBTAPE)
    yield server
    server.stop()


@pytest.fixture
def page(browser, server):
    """Any fault in a script, breach of the policy or outside request fails the test."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda note: "Failed to load resource" in note.text or faults.append(note.text))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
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


def test_jobs_appear_as_they_run_and_names_stay_text(page, server):
    page.goto(server.url)
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    assert server.token not in page.url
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
    assert page.locator("main img").count() == 0


def test_a_failed_tape_opens_at_evidence_far_from_its_end(page, server, jt):
    taping = Taping(keep="4M").write(numbered_lines(900_000))
    jt("mark", "j", "loaded")
    taping.write(b"\r10%\r100%\n\x1b[31mRuntimeError: CUDA out of memory.\x1b[0m\n", "stderr")
    samples = tuple(Sample(now_us() + n * 10**6, n, n * GIB, 1) for n in range(1, 4))
    taping.tape.set_vitals(ResourceUsage(samples, peak_memory_bytes=3 * GIB, memory_limit_bytes=4 * GIB))
    taping.write(b"  at cleanup\n" * 5000, "stderr").finish("failed")
    page.goto(f"{server.url}#tape=j")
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
def test_evidence_and_matches_deep_in_a_long_line_come_into_view(page, server, wraps):
    filler = b"ab cd " * 2000
    record(output=filler + b"\x1b[31mCUDA out of memory\x1b[0m " + filler + b"needle " + filler * 3, state="failed")
    page.goto(f"{server.url}#tape=j")
    expect(page.locator(".evidence")).to_be_attached()
    if not wraps:
        press(page, "w", "e")
    expect(page.locator(".evidence .coloured")).to_be_in_viewport()
    enter(page, "/", "needle")
    expect(page.locator(".focus .match")).to_be_in_viewport()


def test_scrolling_searching_and_linking_in_a_long_log(page, server):
    record(output=numbered_lines(300_000))
    page.goto(f"{server.url}#tape=j")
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


def test_following_redraws_bars_outruns_a_flood_and_stops_when_scrolled(page, server):
    taping = Taping()
    page.goto(f"{server.url}#tape=j")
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


def test_a_bad_host_comes_first_among_many_tasks(page, server):
    now, error = now_us(), b"sh: 1: samtools: not found\n"
    fails = [number % 50 == 7 for number in range(5000)]
    pack_job("j", [(str(n), f"n{n % 50}", now + n, now + 10**6, 127 * bad, error * bad) for n, bad in enumerate(fails)])
    page.goto(f"{server.url}#job=j")
    expect(page.locator(".finding h2")).to_contain_text("samtools")
    expect(page.locator(".host").first).to_have_text(re.compile("^n7excluded100 of 100 failed$"))
    assert page.locator("main *").count() < 3000
    page.get_by_role("button", name="n7", exact=True).click()
    expect(page.locator("tbody b").nth(1)).to_have_text("57")
    page.locator(".host canvas").first.click(position={"x": 2, "y": 2})
    expect(page.locator(".evidence")).to_contain_text("samtools: not found")
    expect(page.locator("h1")).to_have_text("7")


def test_no_token_no_such_job_and_no_server_are_each_explained(page, server):
    record("sweep")
    page.emulate_media(color_scheme="dark")
    page.goto(f"{server.address}/?token=old#job=swep")
    expect(page.get_by_text("not this server's token")).to_be_visible()
    page.get_by_label("Token").fill(server.url)
    press(page, "Enter")
    expect(page.get_by_text("no such job: 'swep'; did you mean 'sweep'?")).to_be_visible()
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 17, 22)")
    press(page, "D", "1")
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")
    expect(page.locator("tbody b")).to_have_text("sweep")
    server.process.kill()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.locator("tbody b")).to_have_text("sweep")


@pytest.mark.parametrize("strips", [True, False])
def test_under_a_proxys_prefix_on_another_port(page, server, strips):
    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/node/7/"):
                return self.send_error(404)
            with contextlib.suppress(OSError, http.client.HTTPException):
                answer = server.ask(self.path.removeprefix("/node/7" * strips), dict(self.headers))
                self.send_response_only(answer.status)
                for header in answer.getheaders():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(answer.read())

    record(output=b"through\n")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{proxy.server_port}/node/7/?token={server.token}#tape=j")
        expect(line(page, "through")).to_be_visible()
        proxy.shutdown()
