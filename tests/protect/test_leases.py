"""Hosts that vanish in the middle of a write."""

import os
import shutil
import subprocess
import sys

import on_hosts
import pytest

ISOLATED = ["unshare", "--net", "--map-root-user"]


def can_make_hosts():
    trial = [*ISOLATED, "ip", "link", "add", "type", "veth"]
    return shutil.which("unshare") and subprocess.run(trial, capture_output=True).returncode == 0


@pytest.mark.skipif(not can_make_hosts(), reason="needs network namespaces")
def test_leases_on_separate_hosts(tmp_path, request):
    tests = request.config.rootpath / "tests"
    environment = os.environ | {"PYTHONPATH": f"{tests}:{tests / 'protect'}"}
    command = [*ISOLATED, sys.executable, on_hosts.__file__, tmp_path]
    done = subprocess.check_output(command, env=environment, text=True, timeout=280)
    assert done.split() == [scene.__name__ for scene in on_hosts.SCENES]
