"""Writes a short report for a ticket.

All that came from the job is inside code, where no tracker makes a link, a mention or a command of it.
"""

import re
import textwrap
from collections.abc import Iterable, Iterator

from jobtape._base.units import count_of
from jobtape._cli.reports.content import Report, is_fact, remark_on, shareable
from jobtape._diagnosis.findings import Evidence, Finding, describe_tasks

_LINE_CHARS, _PROSE_CHARS, _PROSE_COLUMNS = 200, 400, 100
_FINDINGS_SHOWN, _QUOTES_SHOWN, _FACTS_SHOWN, _CHANGES_SHOWN, _NOTES_SHOWN = 3, 3, 2, 3, 2
_MOST_CHARS = 7800  # The first finding always fits.


def as_markdown(report: Report) -> str:
    about = [
        *[f"$ {report.command}"] * bool(report.command),
        *_wrapped("; ".join(report.facts)),
        *report.notes[:_NOTES_SHOWN],
    ]
    text, shown = f"**Job:** {_code(report.title)} **State:** {_code(report.status.state)}\n\n{_block(about)}", 0
    for finding in report.findings[:_FINDINGS_SHOWN]:
        remark = f" ({remark_on(finding)})" if remark_on(finding) else ""
        part = f"\n**Cause:** {_code(finding.cause)}{remark}\n\n{_block(_lines_of(finding))}"
        if shown and len(text + part) > _MOST_CHARS:
            break
        text, shown = text + part, shown + 1
    if left := len(report.findings) - shown:
        text += f"\nThis leaves out {count_of(left, 'more finding')}, which `jobtape why` lists.\n"
    return text if report.findings else f"{text}\n{report.lack_of_findings}\n"


def _lines_of(finding: Finding) -> Iterator[str]:
    yield from _wrapped(finding.summary)
    yield from [f"In {finding.place}"] * bool(finding.place)
    yield describe_tasks(finding)
    quotes, facts = ([one for one in finding.evidence if is_fact(one) == wanted] for wanted in (False, True))
    for quote in quotes[:_QUOTES_SHOWN]:
        yield from ("", *_quoted(quote))
    yield from [""] * bool(facts) + [f"{fact.source}: {fact.text}" for fact in facts[:_FACTS_SHOWN]]
    if finding.changes:
        yield from ("", f"Compared with {finding.like}, which succeeded:")
        yield from (f"  {change}" for change in finding.changes[:_CHANGES_SHOWN])
        yield from [f"  and {len(finding.changes) - _CHANGES_SHOWN} more"] * (len(finding.changes) > _CHANGES_SHOWN)
    if finding.advice:
        yield from ("", *_wrapped(f"Next: {finding.advice}"))


def _quoted(evidence: Evidence) -> list[str]:
    before, after = ([f"  {line}" for line in lines] for lines in (evidence.before, evidence.after))
    return [", ".join(filter(None, (evidence.source, evidence.note))) + ":", *before, f"> {evidence.text}", *after]


def _wrapped(prose: str) -> list[str]:
    return textwrap.wrap(shareable(prose, _PROSE_CHARS), _PROSE_COLUMNS, break_on_hyphens=False)


def _code(text: str) -> str:
    return "`" + shareable(text, _PROSE_COLUMNS).replace("`", "'") + "`"


def _block(lines: Iterable[str]) -> str:
    """Fences lines. Chat programs end a block at any three backticks, however long its fence, so none are left."""
    safe = (re.sub("`{3,}", lambda run: "'" * len(run[0]), shareable(line, _LINE_CHARS)) for line in lines)
    return "```\n" + "".join(f"{line}\n" for line in safe) + "```\n"
