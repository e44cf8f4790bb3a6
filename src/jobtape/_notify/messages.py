"""The text of a message. Names and output are masked, and cannot mention anyone or make a link."""

import re
import shlex
from typing import NamedTuple

from jobtape._base.errors import InvalidArgument
from jobtape._base.text import printable
from jobtape._diagnosis.findings import Finding, telling_lines
from jobtape._diagnosis.review import THOROUGH, describe_share, review_of
from jobtape._diagnosis.rules import load_built_in, load_rules
from jobtape._format.names import default_job
from jobtape._format.records import CANCELLED, FAILED, HUNG, LOST, RUNNING, SUCCEEDED
from jobtape._jobs import summaries
from jobtape._jobs.confirmation import is_script
from jobtape._jobs.recent_jobs import RecentJob, script_of
from jobtape._jobs.verdict_pages import plain_placement
from jobtape._notify.events import STRANDED, Event
from jobtape._schedulers import scheduler_named
from jobtape._secrets import detection
from jobtape._secrets.masking import Masker

_FINDINGS_TOLD, _HOSTS_NAMED = 3, 8
_TITLE_CHARS, _NAME_CHARS, _LINE_CHARS = 100, 40, 240
BREAK = "\u200b"  # It is a space of no width.
# Chat services act on @all, <!channel>, <users/all>, [text](target), `code` fences and bare URLs, even in plain text.
_ACTIVE = re.compile(r"[@<](?=\S)|\](?=\()|:(?=//)|`(?=`)|&(?=#?\w+;)|(?i:\bwww)(?=\.)")


class Message(NamedTuple):
    """`kind` is the event's, which a service may show as a colour."""

    title: str
    body: str
    kind: str


def message_about(event: Event, store_flag: str) -> Message:
    """Words an event. A failure that turns out to be the user's own cancel gets the kind of one."""
    job, kind, lines = event.job, event.kind, []
    if event.is_trouble:
        try:
            rulebook = load_rules()
        except InvalidArgument:
            rulebook = load_built_in()
        review = review_of(job, rulebook, THOROUGH)
        findings = [one for one in review.findings if one.cause != CANCELLED]
        kind = CANCELLED if review.findings and not findings else kind
        secrets = detection.secrets_in_script(script_of(job)) if findings else []
        for finding in findings[:_FINDINGS_TOLD]:
            lines += [*_lines_about(finding, describe_share(review, finding), secrets), ""]
        if len(findings) > _FINDINGS_TOLD:
            lines += [f"And {len(findings) - _FINDINGS_TOLD} more kinds of failure.", ""]
    lines.append(_describe_run(job) + " jobtape did not record it." * (not job.stored))
    if kind == FAILED and (size := _array_size(job)) > sum(job.status.counts.values()):
        lines.append(f"The array has {size:,} elements, so more may fail.")
    if job.stored and job.stored.doubt:
        lines.append(f"That is not confirmed: {job.stored.doubt}.")
    if job.status.lacks_driver and kind != STRANDED:
        lines.append("It has no driver, so nothing is retried. `jobtape wait` carries on with it.")
    label, command = ("Carry on", "wait") if kind == STRANDED else ("More", "why" if event.is_trouble else "logs")
    command = command if job.stored else "why"
    more = f"{label}: jobtape {command} {_inert(shlex.quote(job.name), 4 * _LINE_CHARS)}{store_flag}"
    aside = job.title and f" ({_inert(job.title, _NAME_CHARS)})"
    title = f"{_inert(job.name, _TITLE_CHARS)}{aside} {_verb(event, kind)}"
    return Message(title, "\n".join([*(_inert(line, _LINE_CHARS) for line in lines), more]), kind)


def _describe_run(job: RecentJob) -> str:
    took, counts = summaries.elapsed(job.spans_us), job.status.counts
    if sum(counts.values()) > 1:
        return f"Tasks: {', '.join(f'{n:,} {state}' for state, n in counts.items())}{took and f', after {took}'}."
    return f"It {'has run' if RUNNING in counts else 'ran'} for {took}." if took else "It never started."


def _array_size(job: RecentJob) -> int:
    """Returns the size of the array that a job's first tape ran in, if that has not been seen to end."""
    start = job.stored.tapes[0].start if job.stored and job.stored.tapes and not job.stored.is_closed else None
    if not (start and (place := plain_placement(start))) or start.job != default_job("", place):
        return 0
    return scheduler_named(place.scheduler).array_size(start.environment)


def _verb(event: Event, kind: str) -> str:
    stored = event.job.stored
    if kind == SUCCEEDED and stored and not stored.ledger and not stored.is_closed:
        is_scheduled = any(plain_placement(tape.start) for tape in stored.tapes)
        if stored.doubt or (is_scheduled and not any(map(is_script, stored.tapes))):
            return "succeeded, as far as it is recorded"
    if kind == SUCCEEDED and not stored and not event.job.status.is_confirmed:
        return "succeeded, as far as its scheduler lists it"
    if kind == FAILED and event.job.status.state == LOST:
        return "was lost"
    return {HUNG: "hangs", STRANDED: "has no driver", CANCELLED: "was cancelled"}.get(kind, kind)


def _lines_about(finding: Finding, share: str, secrets: list[bytes]) -> list[str]:
    hosts = ", ".join(finding.hosts[:_HOSTS_NAMED])
    hosts += f" and {len(finding.hosts) - _HOSTS_NAMED} more" * (len(finding.hosts) > _HOSTS_NAMED)
    where = ", ".join(filter(None, (share, hosts and f"on {hosts}")))
    quoted = _without_keys([f"{finding.cause}: {finding.summary}", *telling_lines(finding)], secrets)
    lines = [*quoted, where[:1].upper() + where[1:]]
    return list(filter(None, (*lines, finding.advice and f"Next: {finding.advice}")))


def _without_keys(lines: list[str], secrets: list[bytes]) -> list[str]:
    """Masks also what looks like a key. A message leaves the cluster, and no one may have known all the secrets."""
    masker = Masker([*secrets, *detection.key_like_words("\n".join(lines).encode(errors="replace"))])
    return list(map(masker.mask_text, lines))


def _inert(text: str, most_chars: int) -> str:
    """Masks text again, since a file that jobtape never recorded has its secrets still, and makes it one plain line."""
    line = printable(detection.mask_url(detection.own_masker().mask_text(text)).expandtabs(1))
    line = line if len(line) <= most_chars else line[: most_chars - 1] + "…"
    return _ACTIVE.sub(rf"\g<0>{BREAK}", line)
