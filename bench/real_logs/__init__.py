"""Scores `why` on real logs from public repositories. The labels are a model's, made before `why` saw the logs.

learn.jsonl and score.jsonl point at the logs, and share no repository. The rules were written from the first. The
second is an estimate for other logs only for as long as nobody reads it, so its misses are never listed.

A log is given alone, with no exit code, and only the first finding counts:

acceptable         Its cause is the label's `cause`, or one of `also_ok`. For a success, it is `unknown` or absent.
confidently wrong  A failure gets no finding, or a cause that is not acceptable, not `unknown` and not a guess.
wrong guess        Its cause is not acceptable, and is marked as a guess.
quoted first       Its first evidence, which may join four lines, holds the whole text of one of the label's `lines`,
                   or begins on one. Only the second is a match for `tail -n 1`, so it is also counted alone.
tools' rules off   Only rulebook/9-general.toml is loaded. The code still knows the layout of common tools' output,
                   such as their stack frames, prefixes and closing lines.
"""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jobtape._diagnosis import rules
from jobtape._diagnosis.findings import Finding, explain
from jobtape._diagnosis.line_analysis import body_of, decode
from jobtape._diagnosis.log_files import attempts_in
from jobtape._diagnosis.targets import MAX_BYTES_PER_LOG

_TAIL_LINES = 10


class Result(NamedTuple):
    label: dict
    finding: Finding | None
    is_quoted: bool
    begins_on_it: bool
    is_quoted_by_general_rules: bool
    is_last_line: bool
    is_in_tail: bool

    @property
    def cause(self):
        return self.finding.cause if self.finding else "none"

    @property
    def is_success(self):
        return self.label["cause"] == "none"

    @property
    def is_acceptable(self):
        if self.is_success:
            return self.cause in ("none", "unknown")
        return self.finding is not None and self.cause in (self.label["cause"], *self.label["also_ok"])

    @property
    def is_confidently_wrong(self):
        return not (self.is_acceptable or self.cause == "unknown" or (self.finding and self.finding.guess))

    @property
    def is_a_wrong_guess(self):
        return not self.is_acceptable and bool(self.finding and self.finding.guess)


def labels_of(part: str) -> list[dict]:
    return list(map(json.loads, Path(__file__).with_name(f"{part}.jsonl").read_text().splitlines()))


def read_log(clones: Path, label: dict) -> bytes | None:
    """Returns a log from the clone named OWNER+REPO, or None if it is not there."""
    command = ["git", "-C", clones / label["repo"].replace("/", "+"), "cat-file", "blob", label["blob"]]
    done = subprocess.run(command, capture_output=True)
    return None if done.returncode else done.stdout


def score(label: dict, data: bytes, rulebook: rules.Rulebook, general: rules.Rulebook) -> Result:
    with tempfile.NamedTemporaryFile(suffix=".log") as file:
        file.write(data)
        file.flush()
        with attempts_in([file.name], None) as attempts:
            finding, by_general = (
                next(iter(explain(one, attempts, MAX_BYTES_PER_LOG)), None) for one in (rulebook, general)
            )
    lines = data.removesuffix(b"\n").split(b"\n")
    last = max((number for number, line in enumerate(lines, 1) if line.strip()), default=0)
    telling = {body_of(decode(lines[number - 1])).strip() for number in label["lines"]} - {""}

    def begins_on_it(one):
        if not one or (cursor := one.evidence[0].cursor) is None:
            return False
        number = data.count(b"\n", 0, cursor) + 1
        return number in label["lines"] or body_of(decode(lines[number - 1])).strip() in telling

    def is_quoted(one):
        is_a_line = one and one.evidence[0].cursor is not None
        return bool(is_a_line) and (begins_on_it(one) or any(text in one.evidence[0].text for text in telling))

    def is_shown(shown):
        return any(text in decode(line) for line in shown for text in telling)

    is_last = last in label["lines"] or is_shown(lines[last - 1 : last])
    is_in_tail = max(label["lines"], default=0) > len(lines) - _TAIL_LINES or is_shown(lines[-_TAIL_LINES:])
    return Result(label, finding, is_quoted(finding), begins_on_it(finding), is_quoted(by_general), is_last, is_in_tail)


def table(results: list[Result]) -> Iterator[str]:
    failures = [one for one in results if not one.is_success]
    successes = [one for one in results if one.is_success]
    told = [one for one in failures if one.label["lines"]]
    deep = [one for one in told if not one.is_in_tail]

    def share(among, field):
        count = sum(map(field, among))
        return f"{count} of {len(among)} ({count / max(1, len(among)):.1%})"

    def tails(among):
        return share(among, lambda one: one.is_last_line), share(among, lambda one: one.is_in_tail)

    rows = [
        ("Measure", "`why`", "Target", "`tail -n 1`", "Anywhere in `tail`"),
        ("---",) * 5,
        ("An acceptable cause", share(failures, lambda one: one.is_acceptable), "≥ 92%", "", ""),
        ("Confidently wrong", share(failures, lambda one: one.is_confidently_wrong), "≤ 3%", "", ""),
        ("Marked as a guess", share(failures, lambda one: bool(one.finding and one.finding.guess)), "", "", ""),
        ("A wrong guess", share(failures, lambda one: one.is_a_wrong_guess), "", "", ""),
        ("The telling line first", share(told, lambda one: one.is_quoted), "≥ 90%", *tails(told)),
        ("The same, if the quote must begin on it", share(told, lambda one: one.begins_on_it), "", *tails(told)),
        ("The same, if not in the last ten", share(deep, lambda one: one.is_quoted), "≥ 80%", *tails(deep)),
        (
            "The same, with tools' rules off",
            share(told, lambda one: one.is_quoted_by_general_rules),
            "≥ 50%",
            *tails(told),
        ),
        ("A cause given for a success", share(successes, lambda one: not one.is_acceptable), "0", "", ""),
        ("A success called one", share(successes, lambda one: not one.finding), "", "", ""),
    ]
    return (f"| {' | '.join(row)} |" for row in rows)


def misses(results: list[Result]) -> Iterator[str]:
    for one in results:
        if not one.is_acceptable or (one.label["lines"] and not one.is_quoted):
            label, quote = one.label, one.finding.evidence[0].text[:120] if one.finding else ""
            yield f"{label['repo']} {label['path']}: {label['cause']} {label['lines'][:3]}, not {one.cause}: {quote}"
