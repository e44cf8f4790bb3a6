"""The rules, and how lines are weighed, on labelled logs."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jobtape
from jobtape._diagnosis import rules
from jobtape._diagnosis.evidence import ADVICE
from jobtape._diagnosis.findings import explain
from jobtape._diagnosis.log_files import attempts_in
from jobtape._diagnosis.rules import Prefilter

FAILURES = Path(__file__).with_name("failures")
RULEBOOK = rules.load_built_in()
PROGRESS = "\n".join(f"step {step} took {step * 7} ms" for step in range(1, 9))


def first_finding(path, exit_code):
    """As `jobtape.why`, but the rules are loaded once."""
    with attempts_in([str(path)], exit_code) as attempts:
        return next(iter(explain(RULEBOOK, attempts, 1 << 30)), None)


def cause_of(finding):
    return finding.cause if finding else "none"


def sections(name):
    return re.findall(r"^== ([a-z].*)\n((?:(?!== [a-z]).*\n)*)", (FAILURES / name).read_text(), re.MULTILINE)


def test_every_rule_matches_its_examples_and_no_earlier_rule_takes_them():
    assert [problem for rule in RULEBOOK.rules if (problem := rules.find_problem(rule))] == []
    examples = [(rule, example) for rule in RULEBOOK.rules for example in rules.each(rule.example)]
    assert [example for rule, example in examples if RULEBOOK.rule_for(example) is not rule] == []


def test_every_cause_has_a_rule():
    assert {rule.cause for rule in RULEBOOK.rules} == set(ADVICE) - {"hang"}  # Only a look shows a hang.


def test_the_labelled_logs():
    cases = [json.loads(line) for line in (FAILURES / "index.jsonl").read_text().splitlines()]
    assert len(cases) == len(list(FAILURES.glob("*.log")))
    for case in cases:
        finding = first_finding(FAILURES / case["file"], case["exit_code"])
        assert cause_of(finding) in (case["cause"], case.get("or")), case
        assert not case["evidence"] or case["evidence"] in finding.evidence[0].text, case


def test_messages_are_known_whatever_tool_wrote_them(tmp_path):
    wrong = []
    for cause, messages in sections("messages.txt"):
        for message in filter(None, messages.splitlines()):
            (tmp_path / "log").write_text(f"{PROGRESS}\n{message}\n")
            if (found := cause_of(first_finding(tmp_path / "log", 1))) != cause:
                wrong.append((cause, found, message))
    assert not wrong, "\n".join(map(str, wrong))


def test_cause_is_told_from_consequence_and_from_trouble_outlived(tmp_path):
    wrong = []
    for heading, text in sections("stories.txt"):
        cause, exit_code, _ = heading.split(maxsplit=2)
        (tmp_path / "log").write_text(re.sub("(?m)^>", "", re.sub(r"(?m)^\.\.\.$", PROGRESS, text)))
        finding = first_finding(tmp_path / "log", None if exit_code == "-" else int(exit_code))
        quoted = finding.evidence[0].text if finding else ""
        if cause_of(finding) != cause or any(line.strip() not in quoted for line in re.findall("(?m)^>(.*)", text)):
            wrong.append((heading, cause_of(finding), quoted))
    assert not wrong, "\n".join(map(str, wrong))


def test_the_prefilter_drops_no_line_that_a_built_in_pattern_matches():
    patterns = [(rule, pattern) for rule in RULEBOOK.rules for pattern in rules.each(rule.match)]
    for line in (FAILURES / "messages.txt").read_text().splitlines()[::6]:
        picked = set().union(*RULEBOOK.prefilter.candidates(line.encode()).values())
        matching = {number for number, (rule, pattern) in enumerate(patterns) if rule.search(pattern, line, str)}
        assert matching <= picked, line


def test_the_prefilter_passes_no_routine_line():
    """One pattern with a common cue makes a long log three times slower to read."""
    routine = b"""INFO trainer: step=7 loss=0.3 lr=0.0003 device=cuda:0 memory=12 GB on GPU 0
        INFO loader: read shard data/train-7.parquet from the shared file system
        INFO server: 192.0.2.4 "POST /v1/completions" 200 id=c0ffee
        DEBUG scheduler: running 9 requests of job 7 on node n4, waiting 2 requests
        WARNING checkpoint: saving took 800 ms, which is longer than usual"""
    assert RULEBOOK.prefilter.candidates(routine) == {}


_ATOMS = st.sampled_from(["ab", "c", " ", "7", ":", r"\d", r"\.", r"\w", "[a|(]", ".", r"\b", "(?!c)", "é"])
_PATTERNS = st.recursive(
    _ATOMS,
    lambda parts: st.one_of(
        st.lists(parts, min_size=2, max_size=4).map("".join),
        st.builds(
            "(?:{}){}".format,
            st.lists(parts, min_size=1, max_size=3).map("|".join),
            st.sampled_from(["", "", "?", "+", "{0,2}"]),
        ),
    ),
    max_leaves=8,
)


@settings(max_examples=60)
@given(_PATTERNS, st.randoms(use_true_random=True))
def test_the_prefilter_drops_no_line_that_any_pattern_matches(pattern, chance):
    rule, prefilter = rules.Rule(pattern, ""), Prefilter([(pattern, "")])
    for _ in range(100):
        line = "".join(chance.choices(["ab", "C", " ", "7", ":", ".", "é"], k=chance.randrange(7)))
        is_split_by_digits = re.search(r"(?i)[a-z]\d+[a-z]", line)  # To the prefilter, that is one word.
        assert is_split_by_digits or prefilter.candidates(line.encode()) or not rule.search(pattern, line, str), line


def write_rule(tmp_path, text):
    path = tmp_path / "config" / "jobtape" / "rules" / "site.toml"
    path.parent.mkdir(parents=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    (tmp_path / "a.log").write_text("ERROR: no seats left for solver9\n")
    return path


OWN_RULE = """[[rule]]
match = 'no seats left for (?P<what>\\w+)'
example = "no seats left for cfd"
cause = "permission-denied"
summary = "no licence was free"
advice = "Ask for one with --licenses."
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_rule_comes_before_the_built_in_ones(tmp_path, encoding):
    write_rule(tmp_path, OWN_RULE.replace("\n", "\r\n").encode(encoding))
    (finding,) = jobtape.why("a.log")
    assert (finding.cause, finding.summary) == ("permission-denied", "no licence was free: solver9")
    assert finding.advice == "Ask for one with --licenses."


@pytest.mark.parametrize(
    ("right", "wrong", "told"),
    [
        ("(?P<what>", "((?P<what>", "rule 1: bad pattern"),
        ("permission-denied", "permision-denied", "did you mean 'permission-denied'"),
        ('"no seats left for cfd"', '"all is well"', "does not match its example 'all is well'"),
        ('example = "no seats left for cfd"', "", "example"),
        ("summary", "sumary", "sumary"),
        ("summary", "role", "there are report, verdict"),
        ("[[rule]]", "[[rule", "line 1"),
        ("[[rule]]", "[rule]", "[[rule]]"),
        ("[[rule]]", "", "[[rule]]"),
        ("'no seats left for (?P<what>\\w+)'", '"no seats \\w+"', "single quotes"),
    ],
)
def test_a_bad_rule_file_is_named_with_its_fault(tmp_path, right, wrong, told):
    path = write_rule(tmp_path, OWN_RULE.replace(right, wrong))
    with pytest.raises(jobtape.Error) as caught:
        jobtape.why("a.log")
    assert str(path) in str(caught.value)
    assert told in str(caught.value)
