import os

import pytest
from support import sh

from jobtape._secrets.detection import mask_command, useful_environment


@pytest.mark.parametrize(
    ("command", "masked"),
    [
        (["x", "--token", "abc"], ["x", "--token", "***"]),
        (["x", "--api-key=a b"], ["x", "--api-key=***"]),
        (["x", "--db.password", "abc", "next"], ["x", "--db.password", "***", "next"]),
        (["env", "HF_TOKEN=abc", "x"], ["env", "HF_TOKEN=***", "x"]),
        (["env", "WANDB_KEY=abc", "x"], ["env", "WANDB_KEY=***", "x"]),
        (["env", "PGPASSWORD=a;b c", "x"], ["env", "PGPASSWORD=***", "x"]),
        (sh("PGPASSWORD='a b' psql --password abc; ls"), sh("PGPASSWORD=*** psql --password ***; ls")),
        (["psql", "postgres://me:p@ss@db/x"], ["psql", "postgres://me:***@db/x"]),
        (["curl", "-H", "Authorization: Bearer abc.def"], ["curl", "-H", "Authorization: *** ***"]),
        (["curl", "-u", "me:abc"], ["curl", "-u", "me:***"]),
        (["mysql", "-pabc"], ["mysql", "-p***"]),
        (["/bin/curl", "-sume:a b", "h"], ["/bin/curl", "-sume:***", "h"]),
        (["curl", "-s", "--user=me:abc"], ["curl", "-s", "--user=me:***"]),
        (sh("curl -f \\\n -u 'me:abc' h | sort -u a:b"), sh("curl -f \\\n -u 'me:***' h | sort -u a:b")),
        (sh("mysqldump -h db -p'a b' x; mkdir -pv y"), sh("mysqldump -h db -p*** x; mkdir -pv y")),
        (["docker", "login", "-u", "me", "-p", "abc"], ["docker", "login", "-u", "me", "-p", "***"]),
        (["curl", "https://h/o?X-Amz-Signature=abc&v=1"], ["curl", "https://h/o?X-Amz-Signature=***&v=1"]),
        (["x", '{"secret": "abc", "n": 1}'], ["x", '{"secret": ***, "n": 1}']),
        (["x", "--wandb-key", "abc", "wandb.key=abc"], ["x", "--wandb-key", "***", "wandb.key=***"]),
        (["sshpass", "-p", "abc", "ssh", "-p", "22"], ["sshpass", "-p", "***", "ssh", "-p", "22"]),
        (["/bin/sshpass", "-v", "-pabc", "ssh", "-p22"], ["/bin/sshpass", "-v", "-p***", "ssh", "-p22"]),
        (sh("sshpass -p 'a b' ssh -p 22 h"), sh("sshpass -p *** ssh -p 22 h")),
        (["login", "hf_" + "a" * 30], ["login", "hf_***"]),
    ],
)
def test_secrets_in_a_command_are_masked(command, masked):
    assert mask_command(command, {}) == masked


@pytest.mark.parametrize(
    "command",
    [
        ["x", "--max-tokens", "100", "--tokenizer=bert", "--password-file", "p", "--key", "name"],
        ["x", "--use-auth-token", "--verbose"],
        ["psql", "--no-password", "db"],
        ["x", "--pad-token", "<pad>", "--eos_token=</s>", "tokenizer.bos_token=<s>"],
        ["git", "clone", "ssh://git@host/repo"],
        ["docker", "run", "-u", "1000:1000", "-p80:80"],
        ["x", "task-sk-0123456789abcdefghij", "--bypass", "1"],
    ],
)
def test_what_only_resembles_a_secret_is_kept(command):
    assert mask_command(command, {"USE_TOKEN": "1"}) == command


def test_a_secret_variable_is_masked_wherever_its_value_turns_up():
    environment = {"MY_API_TOKEN": "s3cr3t-value", "NCCL_ARGS": "x s3cr3t-value"}
    assert mask_command(["x", "-k", "s3cr3t-value"], environment) == ["x", "-k", "***"]
    assert useful_environment(environment) == {"NCCL_ARGS": "x ***"}


def test_only_listed_variables_are_kept_and_secrets_among_them_are_masked():
    environment = {
        "PATH": "/bin",
        "SLURM_JOB_ID": "7",
        "SLURM_JWT": "abc",
        "ANYTHING": "else",
        "AWS_SECRET_ACCESS_KEY": "k",
    }
    assert useful_environment(environment, ("SLURM_",)) == {"PATH": "/bin", "SLURM_JOB_ID": "7", "SLURM_JWT": "***"}


def test_no_secret_reaches_the_store_and_the_job_still_gets_it(jt, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2hunter2")
    jt("run", "--job", "j", "--", *sh('echo "$1" >got'), "--password", "swordfish", "hunter2hunter2")
    stored = b"".join(path.read_bytes() for path in jt.store.rglob("*") if path.is_file())
    assert b"hunter2" not in stored and b"swordfish" not in stored
    assert (jt.folder / "got").read_text() == "swordfish\n"


@pytest.mark.parametrize("scheduler", [{}, {"SLURM_JOB_ID": "7"}], ids=["job-name", "task-name"])
def test_a_secret_in_place_of_the_program_reaches_no_name_or_message(jt, scheduler):
    said = jt("run", "--", "API_TOKEN=swordfish", "prog", env=os.environ | scheduler, status=127).stderr
    stored = [bytes(path) + (path.read_bytes() if path.is_file() else b"") for path in jt.store.rglob("*")]
    assert b"API_TOKEN=***: command not found" in said
    assert b"swordfish" not in b"".join([said, *stored])
