"""Writes a report as one HTML file, which has no script and loads nothing.

Every text has a greatest length, and every list a greatest size in bytes. Those of the outer lists add up to 1.7 MB,
and all else to under 0.2 MB, so the page is under 2 MB for any job. The first item of any list fits in its room.
"""

import collections
import functools
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import resources
from typing import TypeVar

import jobtape
from jobtape._base.units import KIB, count_of, format_size, now_us
from jobtape._batch.host_survey import Node, survey
from jobtape._cli.printing import duration, format_values, local_time
from jobtape._cli.reports import plots
from jobtape._cli.reports.content import Report, is_fact, remark_on, zoned_time
from jobtape._cli.reports.markup import Markup, fitting, h, joined, left_out, text
from jobtape._cli.show import attempt_facts
from jobtape._diagnosis import tapes
from jobtape._diagnosis.evidence import Log
from jobtape._diagnosis.findings import Evidence, Finding
from jobtape._diagnosis.line_analysis import decode
from jobtape._format import hangs
from jobtape._format.hangs import Group
from jobtape._format.records import FAILED, LOST, SUCCEEDED
from jobtape._jobs import stacks, summaries, usage
from jobtape._jobs.job import natural_order
from jobtape._jobs.summaries import TaskRow
from jobtape._store.tape import StoredTape

T = TypeVar("T")

_FINDINGS_BYTES, _BRIEF_FINDINGS_BYTES, _STACKS_BYTES, _ATTEMPTS_BYTES = 500_000, 100_000, 250_000, 650_000
_TABLE_BYTES = 100_000  # There are two tables.
_LINES_BYTES, _FACTS_BYTES, _NOTES_BYTES = 30_000, 40_000, 15_000

_FINDINGS_IN_FULL, _FINDINGS_OPEN, _GROUPS_SHOWN, _STREAMS_SHOWN = 20, 3, 24, 6
_MOST_ROWS, _ROWS_UNFOLDED, _NAMES_SHOWN = 300, 10, 12
_LINES_BEFORE, _LAST_LINES, _WINDOW_BYTES = 12, 60, 32 * KIB
_LONG_TEXT_CHARS = 2000

_STYLE_SHEETS = ("_web/page/base.css", "_web/page/job.css", "_web/page/tape.css", "_cli/reports/page.css")
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def as_page(report: Report) -> bytes:
    """Returns the page, in UTF-8. Its job must have been read whole."""
    page = _Page(report)
    sections = {
        "Findings": page.findings(),
        "Stacks": page.stacks(),
        "Hosts": page.hosts(),
        "Use": page.use(),
        "Tasks": page.tasks(),
        "Attempts": page.attempts(),
    }
    shown = {name: markup for name, parts in sections.items() if (markup := joined(parts))}
    links = (h("a", name, href=f"#{name.lower()}") for name in shown)
    top = h("nav top", h("span brand", Markup(_resource("_web/page/icon.svg")), "jobtape report"), *links)
    body = (h("section", h("h2 title", name), markup, id=name.lower()) for name, markup in shown.items())
    written = f"Written by jobtape {jobtape.__version__} at {zoned_time(now_us())}. Known secrets are masked."
    main = h("main", page.heading(), *body, h("p muted footnote", f"{written} Long lines are cut at “…”."))
    head = h("head", _HEAD, h("title", f"{report.title}: {report.status.state}"), h("style", _style()))
    return f"<!doctype html>\n{h('html', head, h('body', top, main), lang='en')}\n".encode()


class _Page:
    """Each public method draws one section, which is empty if the job has nothing for it."""

    def __init__(self, report: Report) -> None:
        self._report, self._job = report, report.job
        self._ref = shlex.quote(report.title)
        self._tapes = {tapes.ref_of(tape): tape for tape in report.job.tapes}

    def heading(self) -> Markup:
        report, status = self._report, self._report.status
        return h(
            "header heading",
            h("h1", report.title, _badge(status.state)),
            h("div facts", *(h("span", fact) for fact in report.facts)),
            h("code command", text(report.command, _LONG_TEXT_CHARS)) if report.command else None,
            _meter(status.counts) if sum(status.counts.values()) > 1 else None,
            _notes(report.notes),
        )

    def findings(self) -> Iterator[Markup | None]:
        if not (findings := self._report.findings):
            yield h("p card part", self._report.lack_of_findings)
            return
        cards = fitting(enumerate(findings[:_FINDINGS_IN_FULL]), lambda one: self._finding(*one), _FINDINGS_BYTES)
        yield from cards
        rest = findings[len(cards) :]
        rows = (
            (_cause(one), joined([one.summary, h("span muted", f" {remark_on(one)}")]), one.spread, _names(one.tasks))
            for one in rest[:_MOST_ROWS]
        )
        header = ("Cause", "Summary", "Where", "Tasks")
        yield _table(header, rows, len(rest), "finding", f"why {self._ref}", _BRIEF_FINDINGS_BYTES)

    def stacks(self) -> Iterator[Markup | None]:
        groups, time_us, is_stalled, is_hung, notes = stacks.last_stacks(self._job.newest)
        if time_us is None:
            return
        drawn = fitting(groups[:_GROUPS_SHOWN], lambda group: _stack(group, is_hung), _STACKS_BYTES)
        when = f"Seen at {local_time(time_us)}{', in a silence that lasted' * is_stalled}. The innermost call is first."
        more = left_out(len(groups) - len(drawn), "group", f"stacks {self._ref}")
        yield h("div card stacks", h("p muted", when), h("div", *drawn), _notes(notes), more)

    def hosts(self) -> Iterator[Markup | None]:
        """Lists the hosts, the worst first. An attempt that says nothing of its host is counted as `Other`."""
        attempts = collections.Counter(tape.start.host for tape in self._job.tapes if tape.start.host)
        surveyed = {node.host: node for node in survey(self._report.catalog, self._job)}
        nodes = [surveyed.get(name) or Node(name, 0, 0, None) for name in attempts.keys() | surveyed.keys()]
        causes: dict[str, dict[str, Finding]] = collections.defaultdict(dict)
        for finding in self._report.findings:
            for name in finding.hosts:
                causes[name].setdefault(finding.cause, finding)
        suspects = {name for finding in self._report.findings[:1] for name in finding.hosts}

        def place(node: Node) -> tuple[object, ...]:
            share = node.failed / (node.succeeded + node.failed or 1)
            return not node.exclusion, node.host not in suspects, -share, natural_order(node.host)

        def row(node: Node) -> Sequence[str]:
            other = attempts[node.host] - node.succeeded - node.failed
            meter = _meter({FAILED: node.failed, SUCCEEDED: node.succeeded, "pending": other})
            counts = (f"{count:,}" if count > 0 else "" for count in (node.succeeded, node.failed, other))
            held = h("div muted", f"Excluded: {node.exclusion.reason}") if node.exclusion else None
            return h("b", node.host), meter, *counts, joined([*map(_cause, causes[node.host].values()), held])

        header = ("Host", "Attempts", "Succeeded", "Failed", "Other", "Findings")
        yield _table(header, map(row, sorted(nodes, key=place)[:_MOST_ROWS]), len(nodes), "host", f"nodes {self._ref}")

    def use(self) -> Iterator[Markup]:
        whole = usage.job_usage(tasks := usage.task_usages(self._job.newest))
        drawn = list(plots.plots_over_tasks(tasks, whole)) if len(tasks) > 1 else []
        legend = h("span muted", "A bar for each task, from the least to the most.") if drawn else None
        flags = usage.as_options(whole.suggest)
        advice = h("span muted", "Next time: ", h("code", flags)) if flags else None
        if drawn or advice or whole.notes:
            header = h("header", legend, advice) if legend or advice else None
            yield h("div card usage", header, h("div plots", *drawn) if drawn else None, _notes(whole.notes))

    def tasks(self) -> Iterator[Markup | None]:
        """Lists the tasks of the first finding, then the others that failed, and those that succeeded last."""
        if len(self._job.tasks) < 2:
            return
        first = {name for finding in self._report.findings[:1] for name in finding.tasks}
        states = ((task, task.state) for task in self._job.tasks)
        ordered = sorted(
            states, key=lambda one: (one[0].name not in first, one[1] not in (FAILED, LOST), one[1] == SUCCEEDED)
        )
        rows = (_task_cells(summaries.task_row(task)) for task, _ in ordered[:_MOST_ROWS])
        header = ("Task", "State", "Attempts", "Host", "Elapsed", "End", "Values")
        yield _table(header, rows, len(ordered), "task", f"ls {self._ref}")

    def attempts(self) -> Iterator[Markup | None]:
        """Describes the attempts that the findings quote, and the one that they are compared with."""
        findings = self._report.findings[:_FINDINGS_IN_FULL]
        sources = [tapes.split_source(one.source)[0] for finding in findings for one in finding.evidence]
        sources += [finding.like for finding in findings[:1] if finding.like]
        quoted = [self._tapes[source] for source in dict.fromkeys(sources) if source in self._tapes]
        examples = quoted or self._job.newest[:1]
        cards = fitting(examples, lambda tape: self._attempt(tape, tape is examples[0]), _ATTEMPTS_BYTES)
        yield from cards
        yield left_out(len(self._tapes) - len(cards), "attempt", f"show {self._ref}")

    def _finding(self, number: int, finding: Finding) -> Markup:
        remark = h("span muted remark", remark_on(finding))
        heading = h("h2", _cause(finding), h("span summary", finding.summary), remark)
        compared = h("span source", f"Compared with {finding.like}, which succeeded")
        unread = format_size(finding.unread_bytes) if finding.unread_bytes else ""
        facts = {
            "Raised in": finding.place,
            "Tasks": _names(finding.tasks),
            "Hosts": _names(finding.hosts),
            "Output not read": unread,
        }
        return h(
            f"details card finding {_tone(finding)}",
            h("summary", heading, h("span muted spread", finding.spread)),
            *map(self._evidence, finding.evidence),
            h("div quote", compared, _lines(finding.changes, "change")) if finding.changes else None,
            h("p", h("b", "Next: "), finding.advice) if finding.advice else None,
            h("p muted facts", *(h("span", f"{name}: {fact}") for name, fact in facts.items() if fact)),
            open="" if number < _FINDINGS_OPEN else None,
        )

    def _evidence(self, evidence: Evidence) -> Markup:
        if is_fact(evidence):
            return h("p muted", f"{evidence.source}: {evidence.text}")
        source, stream = tapes.split_source(evidence.source)
        before = evidence.before
        if evidence.cursor is not None and (tape := self._tapes.get(source)):
            lead_up = _lines_up_to(tapes.StreamLog(tape, stream, ""), evidence.cursor)[:-1]
            before = list(filter(None, lead_up))[-_LINES_BEFORE:] or before
        around = [[h("span muted", line) for line in lines] for lines in (before, evidence.after)]
        label = h("span", ", ".join(filter(None, (evidence.source, evidence.note))))
        return h(
            "div quote",
            h("span source", label, evidence.command and h("code", evidence.command)),
            h("pre", *around[0], h("mark", evidence.text), *around[1]),
        )

    def _attempt(self, tape: StoredTape, is_open: bool) -> Markup:
        source, streams, environment = tapes.ref_of(tape), tape.stream_names(), tape.start.environment
        facts = [*attempt_facts(tape), *_gpu_facts(tape)]
        drawn = joined(plots.plots_over_time(tape))
        variables = h("summary", h("b", "Environment"), h("span muted", count_of(len(environment), "variable")))
        return h(
            "details card part attempt",
            h("summary", h("b", source), _badge(tape.state), h("span muted", summaries.ending(tape))),
            _definitions(facts, "fact"),
            drawn and h("div usage", h("div plots", drawn)),
            *(_last_lines(tapes.StreamLog(tape, name, ""), name) for name in streams[:_STREAMS_SHOWN]),
            left_out(len(streams) - _STREAMS_SHOWN, "stream", f"logs {shlex.quote(source)}"),
            h("details variables", variables, _definitions([*environment.items()], "variable"))
            if environment
            else None,
            open="" if is_open else None,
        )


def _gpu_facts(tape: StoredTape) -> Iterator[tuple[str, str]]:
    for gpu in tape.status.vitals.gpus:
        faults = (f"Xid {fault.xid} at {local_time(fault.time_us)}" for fault in gpu.faults)
        yield f"GPU {gpu.index}", ", ".join((gpu.name, gpu.uuid, *faults))


def _last_lines(log: Log, name: str) -> Markup | None:
    if not log.held:
        return None
    lines = _lines_up_to(log, log.held[-1].end)
    lines = lines if lines[-1] else lines[:-1]
    drawn = fitting(reversed(lines[-_LAST_LINES:]), _line, _LINES_BYTES)[::-1]
    is_whole = len(drawn) == len(lines) and log.held[-1].start == 0 and log.held[-1].end <= _WINDOW_BYTES
    label = name if is_whole else f"{name}, the last {count_of(len(drawn), 'line')} of {format_size(log.held[-1].end)}"
    return h("div quote", h("span source", label), h("div tail", h("pre", *drawn)))


def _lines_up_to(log: Log, cursor: int) -> list[str]:
    """Returns the lines just before a cursor, as a terminal left them. The last is the one that the cursor is in."""
    first = next((span.start for span in log.held if span.start <= cursor <= span.end), cursor)
    start = max(first, cursor - _WINDOW_BYTES)
    lines = log.read(start, cursor).split(b"\n")
    # A cut may fall inside a character, which would mislead the guess of its line's encoding.
    cut = ["…" + decode(lines.pop(0), "utf-8")] if start else []
    return [*cut, *map(decode, lines)]


def _stack(group: Group, is_hung: bool) -> Markup:
    is_blamed, place = group.is_odd and is_hung, group.place
    frames = [
        h("mark" if frame is place else "span" if frame.is_own else "span muted", hangs.spell_frame(frame))
        for frame in group.frames
    ]
    label = h("span source", h("b error" if is_blamed else "b", hangs.describe(group)), h("span", _names(group.tasks)))
    return h(f"div quote {FAILED if is_blamed else 'pending'}", label, _lines(frames or [group.program], "call"))


def _task_cells(task: TaskRow) -> Sequence[str]:
    name, values = h("b", task.name), h("code", format_values(task.values)) if task.values else ""
    if not task.attempts:
        return name, _badge(task.state), "", "", "", task.reason or "", values
    last = task.attempts[-1]
    took = duration(last.start_us, last.end_us)
    return name, _badge(task.state), str(last.number), last.host, took, task.reason or last.ending, values


def _table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    total: int,
    noun: str,
    command: str,
    most_bytes: int = _TABLE_BYTES,
) -> Markup | None:
    """Draws the rows that fit, and folds all but the first few away. A column that is empty is dropped."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    if not columns:
        return None
    header, *rows = zip(*columns, strict=True)
    drawn = fitting(rows, lambda cells: h("tr", *(h("td", cell) for cell in cells)), most_bytes)
    table = h("table", h("thead", h("tr", *(h("th", name) for name in header))), h("tbody", *drawn))
    unfold = h("details", h("summary", f"Show {len(drawn):,} rows")) if len(drawn) > _ROWS_UNFOLDED else None
    return h("div card listing", table, unfold, left_out(total - len(drawn), noun, command))


def _some(opening: str, items: Sequence[T], draw: Callable[[T], Markup], most_bytes: int, noun: str) -> Markup:
    drawn = fitting(items, draw, most_bytes)
    return joined([h(opening, *drawn) if drawn else None, left_out(len(items) - len(drawn), noun)])


def _lines(lines: Sequence[str], noun: str) -> Markup:
    return _some("pre", lines, _line, _LINES_BYTES, noun)


def _line(line: str) -> Markup:
    return line if isinstance(line, Markup) else h("span", line or " ")


def _definitions(pairs: Sequence[tuple[str, str]], noun: str) -> Markup:
    def draw(pair: tuple[str, str]) -> Markup:
        return joined([h("dt", pair[0]), h("dd", text(pair[1], _LONG_TEXT_CHARS))])

    return _some("dl", pairs, draw, _FACTS_BYTES, noun)


def _notes(notes: Sequence[str]) -> Markup:
    return _some("div notes", notes, lambda note: h("p", note), _NOTES_BYTES, "note")


def _names(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {more:,} more" * (more > 0)


def _badge(state: str) -> Markup:
    return h(f"span badge {state}", state)


def _cause(finding: Finding) -> Markup:
    return h(f"span tag {_tone(finding)}", finding.cause)


def _tone(finding: Finding) -> str:
    return "cancelled" if remark_on(finding) else FAILED


def _meter(counts: dict[str, int]) -> Markup:
    return h("span meter", *(h(f"span {state}", style=f"flex-grow:{n}") for state, n in counts.items() if n > 0))


@functools.cache
def _style() -> Markup:
    """The viewer's script chooses its theme. Here the reader's own preference does."""
    sheets, dark = "".join(map(_resource, _STYLE_SHEETS)), r':root\[data-theme="dark"\] (\{[^}]*\})'
    return Markup(re.sub(dark, r"@media screen and (prefers-color-scheme: dark) { :root \1 }", sheets))


def _resource(path: str) -> str:
    return resources.files("jobtape").joinpath(path).read_text(encoding="utf-8")
