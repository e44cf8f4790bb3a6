import html.parser
import os
import re
import sys
import zipfile
from pathlib import Path

import pytest
from large_batches import MadeUpBatch, large_batch
from markdown_it import MarkdownIt
from support import needs, python, sh
from tapes import Taping, record

import jobtape
from jobtape._base.units import GIB, SECOND_US, now_us
from jobtape._cli.reports.content import report_on
from jobtape._cli.reports.markdown import as_markdown
from jobtape._cli.reports.page import as_page
from jobtape._diagnosis.findings import Evidence, Finding
from jobtape._format.looks import BLOCKED, ON_RANKS, RANKS, Look, Stack, StackFrame
from jobtape._format.names import new_id
from jobtape._format.records import Gpu, GpuFault, ResourceUsage, Sample
from jobtape._jobs.catalog import open_catalog
from jobtape._jobs.refs import Selection, parse_ref

_MARKUP = "<img src=x onerror=alert(1)></pre></title><script>alert(2)</script>"
_TOKEN = "ghp_" + "a1B2" * 9


class Page(html.parser.HTMLParser):
    """What a browser would make of a page: its elements, and the text of each section."""

    def __init__(self, data):
        super().__init__()
        self.size, self.elements, self.text, self._section = len(data), [], {"": ""}, ""
        self.feed(data.decode())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self._section = dict(attributes)["id"] if tag == "section" else self._section

    def handle_data(self, data):
        if self.lasttag != "style":
            self.text[self._section] = self.text.get(self._section, "") + data + "\n"

    def count(self, name):
        return sum(tag == name for tag, _ in self.elements)


def reported(ref="j"):
    return report_on(Selection(open_catalog(None, None), parse_ref(ref)), "")


def page_of(ref="j"):
    return Page(as_page(reported(ref)))


def start_ago(seconds, **start):
    time_us = now_us() - seconds * SECOND_US
    return {"time_us": time_us, "id": new_id(time_us)} | start


def hung_ranks(count, function="load_batch", depth=1):
    """Rank 1 waits for a lock, and the others wait for it."""
    callers, tapings = [StackFrame("main", "train.py", 88, True)] * depth, []
    for rank in range(count):
        start = start_ago(900, host=f"n{rank}", environment={"RANK": str(rank), "WORLD_SIZE": str(count)})
        odd = Stack(BLOCKED, "python", (7,), (rank,), (StackFrame(function, "data.py", 41, True), *callers), "a lock")
        waiting = Stack(ON_RANKS, "python", (7,), (rank,), (StackFrame("all_reduce"), *callers), "all_reduce")
        tapings.append(taping := Taping("j", f"rank{rank}", start))
        taping.tape.output_us = start["time_us"]
        taping.tape.add_look(Look(now_us(), 1, RANKS, (odd if rank == 1 else waiting,), "asked", count), 600)
        taping.ship()
    return tapings


@pytest.mark.slow
def test_a_failing_batch_gets_one_private_page_that_loads_nothing(jt, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    code = "import sys\ndef fit(rate):\n    return 1 / rate\nprint('fitting'); fit(int(sys.argv[1]))"
    Path("fit.py").write_text(code)
    jt("map", "--job", "j", "--", sys.executable, "fit.py", ":::", "1", "0", status=1)
    printed = jt("report", "last", "-o", "j.html", "--markdown").stdout.decode()
    assert "ZeroDivisionError" in printed and os.stat("j.html").st_mode & 0o777 == 0o600
    page = Page(data := Path("j.html").read_bytes())
    assert "2 tasks: 1 succeeded, 1 failed" in page.text[""]
    assert "Traceback (most recent call last)" in page.text["findings"], "it has more context than `why`"
    assert "jobtape logs j/2@1 --stream stderr" in page.text["findings"]
    assert os.uname().nodename in page.text["hosts"] and "Next time" in page.text["use"]
    assert "fitting" in page.text["attempts"] and "OMP_NUM_THREADS\n3" in page.text["attempts"]
    addresses = [value for _, named in page.elements for name, value in named.items() if name in ("href", "src")]
    assert addresses == [f"#{name}" for name in page.text if name] and not page.count("script")
    assert not re.search(rb"url\(|@import|data-theme", data) and b"prefers-color-scheme: dark" in data


def test_the_worst_host_and_the_failed_tasks_come_first(jt):
    for number in range(6):
        is_bad = number >= 4
        output, state = (b"sh: 1: samtools: not found\n", "failed") if is_bad else (b"done\n", "succeeded")
        record("j", f"t{number}", output, state, host="n9" if is_bad else "n1")
    page = page_of()
    assert re.findall(r"(?m)^n\d$", page.text["hosts"]) == ["n9", "n1"] and "missing-executable" in page.text["hosts"]
    assert re.findall(r"(?m)^t\d$", page.text["tasks"])[:3] == ["t4", "t5", "t0"]
    assert "n1" not in page_of("j/t4").text["hosts"]


def test_a_hang_shows_the_odd_stack_first_and_says_that_it_still_runs(jt):
    tapings = hung_ranks(3)
    page = page_of()
    assert "3 attempts had not ended" in page.text[""] and "rank 1 on n1" in page.text["findings"]
    assert page.text["stacks"].index("load_batch (data.py:41)") < page.text["stacks"].index("all_reduce")
    assert re.findall(r"(?m)^n\d$", page.text["hosts"]) == ["n1", "n0", "n2"]
    assert "> load_batch (data.py:41)" in as_markdown(reported())
    for taping in tapings:
        taping.finish("cancelled")


def test_an_attempt_has_its_plots_and_its_gpus_faults(jt):
    taping = Taping("j", "t", start := start_ago(60)).write(b"training\n")
    times = [start["time_us"] + n * 10 * SECOND_US for n in range(1, 7)]
    samples = tuple(Sample(at, n * 9, n * GIB, 1, 0, 0, (80 + n, None), n * GIB) for n, at in enumerate(times, 1))
    gpus = Gpu(0, "GPU-a", "A100", 40 * GIB), Gpu(3, "GPU-b", "A100", 40 * GIB, faults=(GpuFault(79, times[2]),))
    taping.tape.set_vitals(ResourceUsage(samples, gpus=gpus))
    taping.finish("failed")
    page = page_of()
    plots = [named["aria-label"] for _, named in page.elements if named.get("role") == "img"]
    assert plots == ["Memory: peak 6 GiB", "CPU: peak 0.90 cores", "GPU 0: peak 86%", "GPU memory: peak 6 GiB"]
    assert "A100, GPU-b, Xid 79" in page.text["attempts"]


def test_a_job_that_has_not_failed_is_not_said_to_have_succeeded(jt):
    live = Taping().write(b"working\n").ship()
    assert "found so far" in page_of().text["findings"] and "`running`" in as_markdown(reported())
    live.finish()
    assert "No failure was found" in page_of().text["findings"] and "working" in page_of().text["attempts"]


def test_a_batch_that_has_not_begun_has_only_its_tasks(jt):
    batch = MadeUpBatch("j", 2)
    page = page_of()
    assert list(page.text) == ["", "findings", "tasks"] and "2 tasks: 2 pending" in page.text[""]
    batch.lease.leave(is_finished=False)


def test_an_exception_has_its_place(jt):
    Path("fit.py").write_text("def step():\n    1 / 0\nstep()\n")
    jt("run", "--job", "j", "--", sys.executable, "fit.py", status=1)
    assert b"In step (fit.py:2)" in jt("report", "j", "--markdown", "-o", "j.html").stdout
    assert "Raised in: step (fit.py:2)" in Path("j.html").read_text()


def test_what_a_job_printed_stays_text(jt):
    said = f"@everyone [a](http://example.org) www.example.org #12 {_MARKUP}"
    output = f"```\n/close ```` \x1b]0;title\x07\u202e\n~~~\nValueError: {said}\n".encode() + b"\xff\xfe\0\n"
    name = "`<b>*j*"
    record(name, "<i>", output, "failed", host=_MARKUP, command=[_MARKUP, "\n```"], environment={_MARKUP: _MARKUP})
    page = page_of("last")
    assert not any(map(page.count, ("img", "script", "i"))) and said in page.text["findings"]
    assert name in page.text[""] and "".join(page.text.values()).replace("\n", "").isprintable()

    ticket = as_markdown(reported("last"))
    blocks = MarkdownIt().parse(ticket)
    fenced = [block.content for block in blocks if block.type == "fence"]
    assert said in fenced[1] and ticket.count("```") == 2 * len(fenced) == 4
    inline = [part for block in blocks for part in block.children or ()]
    assert {part.type for part in inline} == {"text", "strong_open", "strong_close", "code_inline"}
    assert "".join(part.content for part in inline if part.type == "text").split() == ["Job:", "State:", "Cause:"]


def test_secrets_are_masked_even_if_the_tape_has_them(jt, monkeypatch):
    monkeypatch.setenv("MY_PASSWORD", "correct-horse-77")
    jobtape.run(sh(f'echo "error: $MY_PASSWORD {_TOKEN}"; exit 1'), job="j", mask=False, quiet=True)
    shared = jt("report", "j", "-o", "j.html", "--markdown").stdout.decode() + Path("j.html").read_text()
    assert "error: ****" in shared and "correct-horse" not in shared and _TOKEN not in shared


def test_no_part_of_a_secret_shows_where_an_excerpt_cuts_it(jt):
    cut_by_window = f"{_TOKEN}\n{'y' * (32 * 1024 - 30)}\n"
    cut_by_quote = "ValueError: " + f"{_TOKEN} " * 200 + "\n"
    Taping(mask=False).write(cut_by_window.encode()).write(cut_by_quote.encode(), "stderr").finish("failed")
    shared = jt("report", "j", "-o", "j.html", "--markdown").stdout.decode() + Path("j.html").read_text()
    assert "ValueError: ghp_****" in shared and _TOKEN[-4:] not in shared


def test_of_a_long_line_it_shows_the_end_and_of_a_bar_its_last_state(jt):
    bar = b"".join(b"\r%d%%|###|" % percent for percent in range(101))
    Taping().write(b"x" * 1_000_000 + b" the end").write(bar + b"\n", "stderr").finish("failed")
    page = page_of()
    assert "xxx the end\n" in page.text["attempts"] and "the last 1 line of 976.6 KiB" in page.text["attempts"]
    assert "stderr\n100%|###|\n" in page.text["attempts"] and page.size < 100_000


def test_any_job_fits_and_the_page_says_what_it_left_out(jt):
    wide = "&" * 600  # Escaping makes it five times as long.
    tapings = hung_ranks(2, wide, depth=1000)
    for number in range(22):
        environment = {f"V{n}": wide for n in range(20)}
        record("j", f"t{number}", f"{wide}\n".encode() * 12, "failed", command=[wide], environment=environment)
    lines, names = [wide] * 3, [wide] * 20

    def finding(number):
        evidence = [Evidence(f"j/t{number % 22}@1 stdout", wide, lines, lines, wide, wide, 6611)] * 8
        return Finding(wide, wide, wide, False, names, [f"h{number}"], evidence, wide, False, 1, False, wide, names)

    report = reported()._replace(findings=list(map(finding, range(5000))), notes=[wide] * 100, title=wide)
    page, ticket = Page(as_page(report)), as_markdown(report)
    assert 1_000_000 < page.size < 2_000_000 and len(ticket) < 8000 and "4,999 more findings" in ticket
    told = re.findall(r"leaves out [\d,]+ more (\w+)", "".join(page.text.values()))
    assert set(told) == {"notes", "findings", "changes", "calls", "variables", "attempts"}
    for taping in tapings:
        taping.finish("cancelled")


def test_a_large_batch_lists_some_tasks_and_counts_the_rest(jt):
    large_batch("j", 400, fails_every=100)
    page = page_of()
    assert "leaves out 100 more tasks" in page.text["tasks"] and "jobtape ls j" in page.text["tasks"]
    assert page.count("rect") <= 3 * 160 and page.text["tasks"].count("failed") == 4


@pytest.mark.slow
def test_an_export_begins_with_the_page_and_is_read_as_it_is(jt):
    record("other")
    record("j", "a", b"sh: 1: samtools: not found\n", "failed", user="someone-else", kind="watch")
    jt("export", "j", "-o", jt.folder / "j.zip")
    with zipfile.ZipFile("j.zip") as archive:
        assert archive.namelist()[0] == "REPORT.html" and b"REPORT.html" in archive.read("README.txt")
        assert "--store j.zip | less" in Page(archive.read("REPORT.html")).text["findings"]
    elsewhere = {"env": os.environ | {"JOBTAPE_STORE": str(jt.folder / "none")}}
    assert [task["task"] for task in jt.json("ls", "j.zip", **elsewhere)] == ["a"]
    assert b"samtools" in jt("why", "j.zip", **elsewhere).stdout
    assert "give: last --store j.zip" in jt.error("logs", "j.zip")
    assert b"samtools" in jt("report", "j.zip", "--markdown", **elsewhere).stdout


@pytest.mark.parametrize(
    ("options", "said"),
    [([], "give -o FILE.html"), (["-o", "j.md"], "must end in .html"), (["-o", "no/j.html"], "cannot write no/j.html")],
)
def test_a_wrong_call_is_named(jt, options, said):
    record()
    assert said in jt.error("report", "j", *options)


@pytest.mark.slow
@needs("chromium")
def test_a_browser_opens_it_from_a_file_with_no_request_and_unfolds_its_tables(jt):
    from serving import chromium

    pytest.importorskip("playwright.sync_api", reason="needs Playwright")
    jt("map", "--job", "j", "--", *python(f"raise ValueError({_MARKUP!r})"), ":::", *range(12), status=1)
    jt("report", "j", "-o", "j.html")
    with chromium() as browser:
        tab, events = browser.new_page(color_scheme="dark", viewport={"width": 400, "height": 800}), []
        for name in ("request", "console", "dialog"):
            tab.on(name, lambda event: events.append(event))
        tab.goto(address := (jt.folder / "j.html").as_uri())
        assert _MARKUP in tab.inner_text("mark") and [event.url for event in events] == [address]
        assert tab.evaluate("getComputedStyle(document.documentElement).colorScheme") == "dark"
        assert tab.evaluate("document.documentElement.scrollWidth") == 400
        assert tab.locator("#tasks tbody tr:visible").count() == 10
        tab.click("#tasks summary")
        assert tab.locator("#tasks tbody tr:visible").count() == 12
