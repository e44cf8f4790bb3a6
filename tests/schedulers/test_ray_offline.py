"""What jobtape does for Ray that can be tried with no cluster. Nothing here imports Ray."""

import os
import sys

import pytest
from support import numbered_lines

from jobtape._base.errors import Refused
from jobtape._base.settings import Settings
from jobtape._base.units import GIB, MIB
from jobtape._format.launches import Resources
from jobtape._schedulers import engine_named
from jobtape._schedulers.interface import Rejected
from jobtape._schedulers.placement import host_name
from jobtape._schedulers.ray import NODE_VARIABLE, nodes

IN_A_JOB = {"RAY_JOB_CONFIG_JSON_ENV_VAR": '{"metadata": {"job_submission_id": "x"}}'}


def node(node_id, machine, alive=True, labels=(), **resources):
    listed = {"NodeID": node_id, "NodeManagerHostname": machine, "Alive": alive}
    return listed | {"Labels": dict(labels), "Resources": resources}


NODES = [
    node("aaaaaa01", "head"),
    node("bbbbbb02", "big", CPU=16, GPU=2, memory=64 * GIB, labels={"zone": "b"}),
    node("cccccc03", "twin", CPU=4, memory=8 * GIB),
    node("dddddd04", "twin", alive=False),
]


def test_room_counts_whole_launches_on_live_nodes():
    assert nodes.max_launches_by_host(NODES, Resources()) == {"big": 16, "twin-cccccc": 4}
    assert nodes.max_launches_by_host(NODES, Resources(cpus=3, memory_bytes=5 * GIB)) == {"big": 5, "twin-cccccc": 1}
    assert nodes.max_launches_by_host(NODES, Resources(gpus=1)) == {"big": 2}
    assert nodes.max_launches_by_host(NODES, Resources(arguments=("label:zone=b",))) == {"big": 16}
    assert nodes.total_capacity(NODES, Resources(exclude=("big",))) == 4


def test_a_request_becomes_a_tasks_options():
    wanted = Resources(2, GIB, 1, exclude=("twin", "unknown"), arguments=("label:zone=b", "resource:TPU=0.5"))
    assert nodes.task_options(NODES, wanted) == {
        "num_cpus": 2,
        "num_gpus": 1,
        "memory": GIB,
        "resources": {"TPU": 0.5},
        "max_retries": 0,
        "label_selector": {"zone": "b", "ray.io/node-id": "!in(cccccc03,dddddd04)"},
    }


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        (Resources(account="a"), "nothing like --account"),
        (Resources(gpus=1, exclude=("big",)), "every Ray node that could run it is excluded"),
        *[(Resources(arguments=(word,)), "write resource:NAME") for word in ("resource:a=0", "resource:a=nan", "a=1")],
    ],
)
def test_what_ray_cannot_do_is_rejected(wanted, words):
    with pytest.raises(Rejected, match=words):
        nodes.task_options(NODES, wanted)


def test_a_nodes_name_holds_only_on_its_machine(monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    monkeypatch.setenv(NODE_VARIABLE, f"twin-cccccc@{os.uname().nodename}")
    assert host_name() == "twin-cccccc"
    monkeypatch.setenv(NODE_VARIABLE, "twin-cccccc@elsewhere")
    assert host_name() == "n1"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(Refused, match=r"pip install 'ray\[default\]>="):
        engine_named("ray")


@pytest.mark.parametrize("address", ["local", "http://127.0.0.1:8265", "127.0.0.1", "127.0.0.1:99999", "a b:1"])
def test_an_address_that_names_no_cluster_gets_one_line(jt, monkeypatch, address):
    monkeypatch.setenv("RAY_ADDRESS", address)
    assert "names no cluster to join; set RAY_ADDRESS" in jt.error("map", "--on", "ray", "--", "echo", ":::", "a")


@pytest.mark.parametrize(
    ("size", "backups", "given", "segment_bytes", "keep_bytes"),
    [
        (MIB, 3, {}, MIB, 4 * MIB),
        (MIB, 0, {}, MIB, 2 * MIB),
        (MIB, "", {}, MIB, 6 * MIB),
        ("", 2, {}, 64 * MIB, 192 * MIB),
        (0, 3, {}, 64 * MIB, None),
        (1, 1, {}, 1024, 2048),
        (MIB, 3, {"keep": "1G"}, MIB, GIB),
        (MIB, 3, {"segment_size": "2M"}, 2 * MIB, 4 * MIB),
    ],
)
def test_rays_rotation_settings_set_the_limits(monkeypatch, size, backups, given, segment_bytes, keep_bytes):
    monkeypatch.setenv("RAY_ROTATION_MAX_BYTES", str(size))
    monkeypatch.setenv("RAY_ROTATION_BACKUP_COUNT", str(backups))
    limits = Settings(**given).limits()
    assert (limits.segment_bytes, limits.keep_bytes) == (segment_bytes, keep_bytes)


def test_a_bad_rotation_setting_is_named(jt, monkeypatch):
    monkeypatch.setenv("RAY_ROTATION_BACKUP_COUNT", "many")
    assert "RAY_ROTATION_BACKUP_COUNT: 'many' is not a whole number" in jt.error("run", "--", "true")


@pytest.mark.parametrize(("options", "is_whole"), [((), False), (("--echo", "all"), True)])
def test_echo_defaults_to_a_segment_in_rays_log_alone(jt, both_platforms, options, is_whole):
    command, environment = ("run", "--segment-size", "1K", *options, "--", "seq", 9999), os.environ | IN_A_JOB
    with open(path := jt.folder / "job-driver-x.log", "ab") as log:
        jt(*command, stdout=log, stderr=log, env=environment)
    assert numbered_lines(9999)[:1024] in path.read_bytes()
    assert (numbered_lines(9999) in path.read_bytes()) == is_whole
    assert jt(*command, env=environment).stdout == numbered_lines(9999)


@pytest.mark.parametrize("status", [0, 3, 130])
@pytest.mark.parametrize("count", [290, 9999])
def test_rays_log_has_the_head_and_the_end_however_the_job_ends(jt, status, count):
    command = ("run", "--segment-size", "1K", "--", "sh", "-c", f"seq {count}; exit {status}")
    with open(path := jt.folder / "job-driver-x.log", "ab") as log:
        jt(*command, stdout=log, stderr=log, env=os.environ | IN_A_JOB, status=status)
    assert numbered_lines(count)[:1024] in path.read_bytes()
    assert f"  {count - 1}\n  {count}\n" in path.read_text()
