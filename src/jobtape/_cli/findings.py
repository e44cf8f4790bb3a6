"""Findings in a few lines each, as the last thing that a run or a batch says."""

from collections.abc import Sequence

from jobtape._base.text import say
from jobtape._diagnosis.causes import UNKNOWN
from jobtape._diagnosis.findings import Finding

_TASKS_NAMED = 8


def print_briefly(findings: Sequence[Finding], at_most: int) -> None:
    for finding in findings[:at_most]:
        say(f"{finding.cause}{' (recovered)' * finding.recovered}: {finding.summary}")
        say(f"  {whom(finding)}")
        for line in details(finding):
            say(line)
    if len(findings) > at_most:
        say(f"and {len(findings) - at_most} more kinds of failure")


def whom(finding: Finding) -> str:
    return f"{finding.spread}: {', '.join(finding.tasks[:_TASKS_NAMED])}{', …' * (len(finding.tasks) > _TASKS_NAMED)}"


def details(finding: Finding) -> list[str]:
    """The telling line, unless the summary has it, and the advice."""
    if finding.cause == UNKNOWN:
        return []
    quotes = [one.text.strip() for one in finding.evidence[:1] if one.command]
    return [*(f"  > {quote.expandtabs(1)}" for quote in quotes if quote not in finding.summary), f"  {finding.advice}"]
