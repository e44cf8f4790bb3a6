"""Guesses at the telling line of a failure that no rule knows, by its tone and by where it stands."""

import itertools
import re
from collections.abc import Container, Iterable, Sequence

from jobtape._base.units import KIB
from jobtape._diagnosis import layout
from jobtape._diagnosis.evidence import EXCEPTION, Log
from jobtape._diagnosis.line_analysis import PROGRESS_BAR, RECOVERY, TOOL_MESSAGE, LogPage, template_of
from jobtape._diagnosis.rules import Role, Rule, Rulebook
from jobtape._diagnosis.scanner import Hit, LinesAfterHit, LogScanner, ProgressMeter

_BY_TONE = Rule("", "", EXCEPTION, role=Role.COMPLAINT, survivable=True, guess=True)
_ALARM = re.compile(
    r"""\b(?:errors?|fatal|fail(?:s|ed|ure)?|exception|abort(?:ed|ing)?|abnormal(?:ly)?|died|crashed|giving\ up
    | denied|refused|unable
    | can\ ?not|(?:ca|could|does|did|is|wo)n.t|(?:could|does|did|must|should|may)\ not|must\ (?:be|have|specify|provide)
    | invalid|illegal|incorrect|inconsisten\w+|incompatible|insufficient|wrong|bad|mismatch|missing|corrupt(?:ed)?
    | not\ (?:an?\ |be\ )?(?:found|exist|valid|supported|defined|set|allowed|recogni[sz]ed|enough|implemented)
    | un(?:recogni[sz]ed|defined|expected|supported|known\ [a-z]+)|already\ exists|(?:is|are)\ (?:required|empty)
    | exceed(?:s|ed)|too\ (?:many|few|large|small|long|short|big)|out\ of\ (?:range|bounds)|^\W*usage(?=:)
    | no\ (?:such|valid|\w+\ (?:\w+\ )?(?:found|given|specified|provided))|please\ (?:provide|specify|supply))\b""",
    re.IGNORECASE | re.VERBOSE,
)
# A name, a table or a measurement may hold an alarming word.
_NO_ALARM = re.compile(
    r"""(?<!\S)\S*[/_]\S* | ^.*\w\ {4}.* | \b(?:no|0|zero|without)\ (?:\w+\ )?(?:errors?|fail\w+|missing)
    | \berror\ (?:rate|correct|bar|estim|norm) | ^\W*early\ stop.*
    | ^\s*(?:[.>]\s*)?//.* | ^\s*(?:NOTICE|reason):.* | \bif\ you\ (?:see|get).* | \bmissing\ values?\ generated
    | \berrors?\ ?:\ [a-z\ ]+=\ [-\d].* | (?<![\w.])0\ (?:illegal|invalid|bad|corrupt)
    | \b(?:test|train|training|val|mean|average|avg|max|min|rms|std|relative|absolute|standard|total)\.?\ errors?
    | \b(?:errors?|failed|failures?|missing|invalid|bad)\b[\w\ ()-]{0,30}(?:[:=]|\.{3}|\ is|\ \ )
      \s*(?:[-+]?[\d.]+(?:e\S+)?|-|none)(?![\w/])""",
    re.IGNORECASE | re.VERBOSE,
)
_MARGIN_BYTES = 32 * KIB
_LINES_LOOKED_BACK = 30


def words_at_echoes(rulebook: Rulebook, echoes: Sequence[Hit], normal: Container[str]) -> Hit | None:
    """Looks in what a wrapper last quoted of its child's two streams, and then above the first word of the failure."""
    quotations = [hit for hit in reversed(echoes) if layout.OPENS_QUOTATION.search(hit.quote.text)]
    found = (_last_words(rulebook, hit.quote.log, hit.cursor, normal) for hit in [*quotations[:2], *echoes[:1]])
    return next(filter(None, found), None)


def words_at_end(rulebook: Rulebook, scanners: Iterable[LogScanner], normal: Container[str]) -> Hit | None:
    found = (_last_words(rulebook, one.log, one.log.held[-1].end, normal) for one in scanners)
    return min(filter(None, found), key=lambda hit: hit.following.plain_lines, default=None)


def _is_alarming(body: str) -> bool:
    found = _ALARM.search(body) and _ALARM.search(_NO_ALARM.sub(" ", body))
    return bool(found and not layout.is_mild(body, found.start()) and not RECOVERY.search(body))


def _last_words(rulebook: Rulebook, log: Log, cursor: int, normal: Container[str]) -> Hit | None:
    """Returns the last alarming message before a cursor and since any progress, or in what the line there quotes."""
    held = next(held for held in log.held if held.start <= cursor <= held.end)
    start = max(held.start, cursor - _MARGIN_BYTES)
    page = LogPage(log, start, log.read(start, min(held.end, cursor + _MARGIN_BYTES)))
    at = page.index_at(cursor) if cursor < held.end else len(page.raw)
    quotation = layout.quotation_under(page, at) if cursor < held.end else []
    is_stderr = bool(quotation) and "output" not in page.body(at)

    def is_telling(index: int) -> bool:
        body = page.body(index)
        # A child that printed next to nothing, or ended on a remark under its own name, was saying why it failed.
        is_parting_word = index in quotation[-1:] and (len(quotation) == 1 or TOOL_MESSAGE.match(body.lstrip()))
        if not (_is_alarming(body) or (is_parting_word and is_stderr and not layout.is_mild(body))):
            return False
        if template_of(body) in normal or layout.SMALL_PRINT.match(body) or layout.is_code(page, index):
            return False
        is_warned_of = layout.is_warned_of(page.lines_before(index).splitlines())
        return not (is_warned_of or layout.is_handled(page, index) or rulebook.rule_for(body))

    lines = _back_to_progress(page, quotation[::-1] or page.visible(at, -1))
    if not (run := list(itertools.takewhile(is_telling, itertools.dropwhile(lambda one: not is_telling(one), lines)))):
        return None
    # The same complaint is often made again by each caller, so the first of a run says most.
    index = run[-1]
    rest = layout.rest_of_message(page, index)
    quote, message = page.quote(index, rest=rest), page.message(index, rest)
    later = [one for one in lines[: lines.index(run[0])] if one not in rest]
    following = LinesAfterHit(plain_lines=sum(not layout.REPORT_LINE.search(page.body(one)) for one in later))
    hint = layout.hint_in(message, page, max([index, *rest]))
    return Hit(
        _BY_TONE, quote.cursor, log.time_at(quote.cursor), quote, {"what": message}, True, False, following, hint
    )


def _back_to_progress(page: LogPage, indexes: Iterable[int]) -> list[int]:
    meter, lines = ProgressMeter(), []
    for index in indexes:
        if PROGRESS_BAR.search(body := page.body(index)):
            break
        if layout.is_prose(body):
            lines.append(index)
        is_work = not layout.REPORT_LINE.search(body) and not _is_alarming(body)
        if len(lines) == _LINES_LOOKED_BACK or (is_work and meter.shows_progress(body)):
            break
    return lines
