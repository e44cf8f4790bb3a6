"""Real NFS, in a virtual machine. It is slow to boot, so one boot runs all the tests in on_nfs.py."""

import compileall
import subprocess
import sys
from pathlib import Path

import pytest
from support import needs

import jobtape

TESTS = Path(__file__).parents[1]
ON_NFS = TESTS / "store/on_nfs.py"


@pytest.mark.slow
@pytest.mark.timeout(2400)
@needs("qemu-system-x86_64", "busybox", "cpio", "/sbin/depmod", "/usr/sbin/exportfs")
def test_two_hosts_share_a_store_on_nfs_3_and_4():
    compileall.compile_dir(Path(jobtape.__file__).parent, quiet=1)  # The guest would take a minute over this.
    options = ["-q", "--noconftest", "--tb=short", "--durations=5", "-p", "pytest_timeout", "--timeout=900"]
    tests = ["env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", sys.executable, "-m", "pytest", *options, ON_NFS]
    subprocess.run([*tests, "--collect-only"], check=True)  # This compiles the tests.
    subprocess.run([TESTS / "helpers/linux-vm", "on", "b", *tests], check=True)
