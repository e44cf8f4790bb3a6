"""`doctor`, on this host and with probe jobs."""

import os

import pytest
from support import needs_linux, needs_root

import jobtape
from jobtape._base.settings import Settings
from jobtape._doctor import storage_checks


def report(jt, *options, status=0):
    lines = jt("doctor", *options, status=status).stdout.decode().splitlines()
    return [tuple(line.split(None, 2)) for line in lines]


def said(lines, part, verdict):
    return " | ".join(text for *kind, text in lines if kind == [part, verdict])


def failures(jt, *options):
    return {part: text for part, verdict, text in report(jt, *options, status=1) if verdict == "FAILED"}


def test_it_passes_what_works_and_leaves_nothing_behind(jt, both_stores):
    passed = {part for part, verdict, _ in report(jt) if verdict == "ok"}
    assert passed == {"store", "spool", "cache"}
    assert [entry.key for entry in jobtape.Store()._catalog.backend.walk("")] == ["jobtape.json"]
    assert os.listdir(jt.spool) == []


def test_it_names_each_failure_with_a_remedy(jt):
    (jt.folder / "file").touch()
    failed = failures(jt, "--store", "file/store", "--spool", "file")
    assert failed["store"].endswith("Not a directory; choose another with --store")
    assert failed["spool"].endswith("is not a folder; choose another with --spool")


def test_it_tells_a_missing_bucket_from_missing_keys(jt, s3, monkeypatch):
    assert "no such bucket" in failures(jt, "--store", "s3://no-such-bucket")["store"]
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "no S3 credentials" in failures(jt)["store"]


def test_it_gives_up_on_a_frozen_store(s3, monkeypatch):
    monkeypatch.setattr(storage_checks, "_DEADLINE_S", 0.2)
    s3.freeze()
    (check,) = storage_checks.check_store(Settings().location())
    assert check.level == "FAILED" and "has not answered" in check.text


@needs_root
@needs_linux
def test_it_finds_a_full_spool(jt, small_disk):
    small_disk.fill()
    with open(f"{small_disk.path}/filler", "r+b") as filler:
        filler.truncate((1 << 20) - 4096)  # So that a write is cut short, and raises nothing.
    assert "No space left" in failures(jt, "--spool", small_disk.path)["spool"]


@pytest.mark.parametrize(
    "on", ["local", "lsf", *(pytest.param(one, marks=pytest.mark.slow) for one in ("slurm", "sge"))]
)
def test_a_sound_engine_passes_and_nothing_is_left(jt, cluster_for_on, on):
    passed = said(report(jt, "--on", on), on, "ok")
    assert all(text in passed for text in ("sees the launch folder", "write the store", "spool outlives", "its cache"))
    left = [path.name for path in jt.store.rglob("*") if path.is_file()]
    assert left == ["jobtape.json"] and not os.listdir(jt.spool) and not list(jt.folder.glob("state/*/launches/*"))


def test_a_cache_that_cannot_be_used_fails(jt):
    (jt.folder / "file").touch()
    assert "--cache" in said(report(jt, "--cache", "file/cache", status=1), "cache", "FAILED")


def test_a_refusal_and_a_missing_scheduler_are_told(jt, lsf, monkeypatch):
    assert "No such queue" in said(report(jt, "--on=lsf", "--queue=none", status=1), "lsf", "FAILED")
    monkeypatch.setenv("PATH", "/nowhere")
    assert "sbatch is not on PATH" in said(report(jt, "--on=slurm", status=1), "slurm", "FAILED")


@pytest.mark.slow
class TestOnSlurm:
    def test_a_store_that_only_this_host_sees(self, jt, slurm):
        lines = report(jt, "--on=slurm", "--store", slurm.folder / "local/store", status=1)
        assert "does not see the store" in said(lines, "slurm", "FAILED")

    def test_a_launch_folder_that_only_this_host_sees(self, jt, slurm, monkeypatch):
        monkeypatch.setenv("XDG_STATE_HOME", str(slurm.folder / "local/state"))
        assert "no output in the launch folder" in said(report(jt, "--on=slurm", status=1), "slurm", "FAILED")

    def test_a_spool_that_goes_with_its_job(self, jt, slurm_with):
        epilog = jt.folder / "epilog"
        epilog.write_text(f"#!/bin/sh\n/bin/rm -rf {jt.spool}\n")
        epilog.chmod(0o755)
        slurm_with(conf=f"Epilog={epilog}")
        assert "does not outlive a job" in said(report(jt, "--on=slurm"), "slurm", "warning")

    def test_a_job_that_never_starts_is_cancelled(self, jt, slurm):
        lines = report(jt, "--on=slurm", "--engine-arg=--begin=now+600", "--timeout=1s", status=1)
        assert "had not ended" in said(lines, "slurm", "FAILED") and not slurm.run("squeue", "-h")
