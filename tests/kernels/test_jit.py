import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from dask_ccam._kernels import jit
from dask_ccam._kernels.jit import lazy_kernel

SCRIPT = """
import sys
import numpy as np
from dask_ccam._kernels.jit import lazy_kernel

@lazy_kernel
def total(values):
    return values[0] + values[1]

assert "numba" not in sys.modules
for dtype in sys.argv[1:]:
    assert total(np.array([1, 2], dtype)) == 3
"""


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "kernels.py"
    path.write_text(SCRIPT)
    return path


def start(script, *dtypes, **env):
    env = os.environ | {"NUMBA_CACHE_DIR": str(script.parent / "cache")} | env
    return subprocess.Popen([sys.executable, script, *dtypes], env=env, stdout=subprocess.PIPE, text=True)


def finish(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output


def test_processes_that_start_at_once_leave_a_sound_cache(script):
    dtypes = ["f4", "f8", "i8", "c16"]
    for process in [start(script, *dtypes[first:], *dtypes[:first]) for first in range(4)]:
        finish(process)
    assert len(list(script.parent.rglob("*.nbi"))) == len(dtypes)
    log = finish(start(script, *dtypes, NUMBA_DEBUG_CACHE="1"))
    assert log.count("data loaded") == len(dtypes)


def test_a_damaged_cache_is_passed_over(script):
    finish(start(script, "f8"))
    (data,) = script.parent.rglob("*.nbc")
    data.write_bytes(data.read_bytes()[:50])
    finish(start(script, "f8"))


def test_an_install_with_nowhere_to_write(script):
    # A file where each directory should be stops even root, whom permissions do not.
    blocked = script.parent / "__pycache__"
    blocked.touch()
    finish(start(script, "f8", **dict.fromkeys(["NUMBA_CACHE_DIR", "HOME", "XDG_CACHE_HOME"], str(blocked))))
    assert not list(script.parent.rglob("*.nbi"))


def test_a_lazy_kernel_tells_layouts_and_read_only_arrays_apart():
    @lazy_kernel
    def corner(matrix, offset):
        return matrix[0, 1] + offset

    matrix = np.arange(12.0).reshape(3, 4)
    for variant in (matrix, matrix.T, matrix[:, ::2], np.broadcast_to(matrix, (3, 4))):
        assert corner(variant, 1) == variant[0, 1] + 1
    assert corner(matrix, 0.5) == 1.5


def stand_in(kernel):
    with kernel.standing_in("signature"):
        pass


def join_compilers():
    for thread in threading.enumerate():
        if thread.name == "ccam-compile":
            thread.join()


def test_compiling_starts_once_it_is_worth_it_and_nobody_waits(monkeypatch):
    join_compilers()
    release, compiled = threading.Event(), []
    monkeypatch.setattr(jit, "_compile", lambda *_: release.wait() and (compiled.append(1) or print))
    kernel = jit.BackgroundKernel("mix")
    stand_in(kernel)
    assert not any(thread.name == "ccam-compile" for thread in threading.enumerate())
    monkeypatch.setattr(jit, "PATIENCE_SECONDS", 0)
    try:
        stand_in(kernel)
        stand_in(kernel)
        assert kernel.ready("signature") is None
    finally:
        release.set()
        join_compilers()
    assert kernel.ready("signature") is print
    assert compiled == [1]


def test_a_failure_to_compile_is_only_logged(monkeypatch, caplog):
    monkeypatch.setattr(jit, "PATIENCE_SECONDS", 0)
    kernel = jit.BackgroundKernel("no_such_loop")
    stand_in(kernel)
    join_compilers()
    assert kernel.ready("signature") is None
    assert "Could not compile no_such_loop" in caplog.text
