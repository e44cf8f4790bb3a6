"""A scheduler's output file gives no secret away, though its reader lacks the job's variables."""

import os

import pytest
from plain_jobs import run
from support import JOBTAPE

from jobtape._secrets.detection import disguised_names, key_like_words, secrets_in_script

KEY, PASSWORD = "zq81MadeUpSecret7742xk", "correct-horse-battery"
FAIL = 'echo "refused: $LAB_API_TOKEN"; exit 3'


@pytest.fixture(autouse=True)
def on_path(isolated, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(JOBTAPE)}:{os.environ['PATH']}")


@pytest.mark.parametrize("secret, copied", [(KEY, [b"refused: " + b"*" * len(KEY)]), (PASSWORD, [])])
def test_a_script_that_fails_after_its_last_tape(jt, slurm, monkeypatch, secret, copied):
    with monkeypatch.context() as patch:
        patch.setenv("LAB_API_TOKEN", secret)
        job = run(slurm, f"jobtape run -q -- true; {FAIL}", "--job-name=post")
    assert [(one["state"], one["name"]) for one in jt.json("ls")] == [("failed", "post")]
    assert jt("logs", f"slurm-{job}/script").stdout.splitlines()[-1:] == copied


def test_a_job_that_was_never_recorded(jt, slurm):
    jt("run", "--", "true")
    job = run(slurm, f"LAB_API_TOKEN={KEY}; {FAIL}")
    report = jt("report", f"slurm:{job}", "--markdown", "-o", "r.html").stdout + (jt.folder / "r.html").read_bytes()
    assert b"refused: ****" in report and KEY.encode() not in report


def test_a_secret_that_the_script_sets(jt, slurm):
    job = run(slurm, f"#!/usr/bin/env -S jobtape run -- bash\nexport LAB_API_TOKEN='{PASSWORD}'\n{FAIL}\n")
    assert jt("logs", f"slurm-{job}").stdout == b"refused: " + b"*" * len(PASSWORD) + b"\n"


@pytest.mark.parametrize(
    "line, secrets",
    [
        (f"export DB_PASSWORD={PASSWORD}  # for the lab", [PASSWORD]),
        (f'fit --api-key "{KEY}" --data liver-samples', [KEY]),
        ("export HF_TOKEN=$(cat ~/.hf/token) API_KEY=$SOME_OTHER_NAME A_SECRET=`cat /etc/some-file`", []),
        ("SAMPLE=SRR1234567890 SORT_KEY=chromosome fit --max-tokens 1000000000 --token --verbosely", []),
    ],
)
def test_what_counts_in_a_script(line, secrets):
    assert secrets_in_script(f"#!/bin/bash\n{line}\n") == [one.encode() for one in secrets]


def test_names_with_numbers_are_no_keys():
    names = b"SRR12345678901 ENSG00000139618 Qwen2ForCausalLM 20261231T081934 ZeroDivisionError 0.123456789012345"
    keys = {KEY.encode(), b"9f8e7d6c5b4a3f2e", b"QWERTYuiopASDFGHjkl7Z"}
    assert key_like_words(b" /".join([names, *keys])) == keys


def test_only_a_secret_that_looks_like_none_is_named():
    environment = {"A_TOKEN": f"tok_{KEY}", "HF_TOKEN": "hf_" + "aB" * 17, "DB": f"pg://me:{PASSWORD}@db", "X": "1"}
    secrets = [one.encode() for one in (environment["A_TOKEN"], environment["HF_TOKEN"], PASSWORD)]
    assert disguised_names(secrets, environment) == ["DB"]
