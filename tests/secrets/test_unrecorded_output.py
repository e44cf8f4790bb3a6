"""A scheduler's output file gives no secret away, though its reader lacks the job's variables."""

import os
from pathlib import Path

import pytest
from plain_jobs import finish, run
from support import JOBTAPE

from jobtape._schedulers import engine_named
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


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_password_that_the_script_exports_is_known_while_the_script_is_unchanged(jt, slurm, is_edited):
    script = jt.folder / "job.sh"
    script.write_text(f"#!/bin/bash\nexport LAB_API_TOKEN={PASSWORD}\njobtape run -q -- true\n{FAIL}\n")
    job = finish(slurm, slurm.run("sbatch", "--parsable", "job.sh").strip())
    if is_edited:
        script.write_text(script.read_text().replace(PASSWORD, "another-password"))
    copied = jt("logs", f"slurm-{job}/script").stdout.splitlines()[-1:]
    assert copied == ([] if is_edited else [b"refused: " + b"*" * len(PASSWORD)])


def test_a_job_that_was_never_recorded(jt, slurm):
    jt("run", "--", "true")
    job = run(slurm, f"LAB_API_TOKEN={KEY}; {FAIL}")
    report = jt("report", f"slurm:{job}", "--markdown", "-o", "r.html").stdout + (jt.folder / "r.html").read_bytes()
    assert b"refused: ****" in report and KEY.encode() not in report


def test_a_secret_that_the_script_sets(jt, slurm):
    job = run(slurm, f"#!/usr/bin/env -S jobtape run -- bash\nexport LAB_API_TOKEN='{PASSWORD}'\n{FAIL}\n")
    assert jt("logs", f"slurm-{job}").stdout == b"refused: " + b"*" * len(PASSWORD) + b"\n"


@pytest.mark.parametrize("first", ["jobtape run -q -- true", pytest.param("true", marks=pytest.mark.slow)])
def test_a_password_that_the_script_sets_outside_any_tape(jt, slurm, first):
    jt("run", "--", "true")
    Path("job.sh").write_text(f"#!/bin/bash\n{first}\nLAB_API_TOKEN={PASSWORD}\n{FAIL}\n")
    job = finish(slurm, slurm.run("sbatch", "--parsable", "job.sh").strip())
    assert PASSWORD in engine_named("slurm").script_of(job)
    if first == "true":
        jt("redo", job, status=1)
    for attempt in range(1, 2 + (first == "true")):
        assert jt("logs", f"slurm-{job}/script@{attempt}").stdout == b"refused: " + b"*" * len(PASSWORD) + b"\n"


def test_a_long_word_in_a_script_is_searched_once():
    assert secrets_in_script("echo token " + "a=" * 200_000) == []


@pytest.mark.parametrize(
    "line, secrets",
    [
        (f"export DB_PASSWORD={PASSWORD}  # for the lab", [PASSWORD]),
        (f'fit --api-key "{KEY}" --data liver-samples', [KEY]),
        (f"fit --verbose --password  \\\n  {PASSWORD}", [PASSWORD]),
        (f"srun --export=ALL,A_TOKEN={KEY} sh -c 'fit --password {PASSWORD}'", [KEY, PASSWORD]),
        (f"# Give --password manually.\n# DB_PASSWORD={PASSWORD}", [PASSWORD]),
        (f'apptainer exec --env DB_PASSWORD="{PASSWORD}" fit.sif', [PASSWORD]),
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
