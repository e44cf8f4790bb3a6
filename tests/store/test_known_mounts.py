"""A store whose mount is away. Each test mounts for real, in a mount namespace of its own."""

import os
import subprocess

import pytest
from support import JOBTAPE, needs_linux

from jobtape._base.errors import StoreUnavailable
from jobtape._store.backends.connect import create_if_absent
from jobtape._store.backends.folder import FolderBackend
from jobtape._system import mounts

pytestmark = needs_linux

PRELUDE = f"""
    set -e; PATH={os.path.dirname(JOBTAPE)}:$PATH
    mkdir disk 'the mount'; mount -t tmpfs disk disk
    back() {{ mount --bind disk 'the mount'; }}
    away() {{ umount -l 'the mount'; }}
    back
"""


@pytest.fixture(params=["the mount/me/store", "the mount"])
def shell(request, jt, monkeypatch):
    """Runs a script that can take the store's mount `away` and bring it `back`. Returns its output and its errors."""
    if subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    monkeypatch.setenv("JOBTAPE_STORE", str(jt.folder / request.param))

    def run(script):
        result = subprocess.run(["unshare", "-m", "sh", "-c", PRELUDE + script], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert os.listdir("the mount") == []
        return result.stdout, result.stderr

    return run


@pytest.mark.slow
@pytest.mark.parametrize("forgotten", ["state", "spool-mounts"], ids=["no home", "a new host"])
def test_a_run_that_starts_meanwhile_waits_in_the_spool(shell, forgotten):
    output, errors = shell(f"""
        jobtape run -- true; away; rm -r {forgotten}
        jobtape run --job j --quiet -- echo kept
        if jobtape ls; then exit 1; fi
        back; jobtape ship; jobtape logs j
    """)
    assert output == "kept\n" and errors.count("created a store") == 1
    assert errors.count("nothing is mounted on") == 3


@pytest.mark.slow
def test_a_run_that_is_under_way_waits_in_the_spool(shell):
    output, errors = shell("""
        jobtape run --job j --quiet -- sh -c "echo before; umount -l 'the mount'; echo after"
        back; jobtape ship; jobtape logs j
    """)
    assert output == "before\nafter\n" and "nothing is mounted on" in errors


def test_a_store_that_was_deleted_from_its_mount_is_made_again(shell):
    _, errors = shell("jobtape run -- true; rm -r disk/*; jobtape run -- true")
    assert errors.count("created a store") == 2


def test_a_host_that_has_never_seen_the_store_goes_by_its_fstab(jt, monkeypatch):
    (jt.folder / "fstab").write_text(f"nas:/a {jt.folder}/a\\040b nfs rw\nnas:/c {jt.folder}/c nfs noauto\n")
    monkeypatch.setattr(mounts, "_FSTAB", "fstab")
    with pytest.raises(StoreUnavailable, match=r"nothing is mounted on .*/a b, which /etc/fstab lists"):
        create_if_absent(FolderBackend(f"{jt.folder}/a b/store"), "it")
    assert not os.path.exists("a b") and create_if_absent(FolderBackend(f"{jt.folder}/c/store"), "it")
