"""A task is stopped before the effects that Python can see, and before nothing else."""

import contextlib
import os
import subprocess
import threading

import numpy as np
import pytest
import zarr

import dask_ccam
from dask_ccam._effects import gate


class Refused(BaseException):
    pass


def refuse(description):
    raise Refused(description)


@pytest.fixture(autouse=True)
def installed():
    gate.install()


@pytest.mark.parametrize(
    ("effect", "words"),
    [
        (lambda folder: (folder / "new").write_text("x"), "for writing"),
        (lambda folder: (folder / "new").mkdir(), "made the folder"),
        (lambda folder: (folder / "old").rename(folder / "new"), "renamed"),
        (lambda folder: (folder / "old").unlink(), "removed"),
        (lambda folder: subprocess.run(["touch", folder / "new"]), "subprocess"),
        (lambda folder: zarr.save_array(folder / "new", np.ones(2)), "new"),  # on Zarr's own threads
        (lambda folder: dask_ccam.once(os.listdir)(folder), "marked with once"),
    ],
)
def test_a_refused_effect_does_not_happen_even_if_the_task_swallows_that(tmp_path, effect, words):
    def task():
        with contextlib.suppress(BaseException):
            effect(tmp_path)

    (tmp_path / "old").touch()
    with pytest.raises(Refused, match=words):
        gate.call(task, before_effect=refuse)
    assert os.listdir(tmp_path) == ["old"]


def test_every_effect_is_announced_before_it_happens(tmp_path):
    seen = []
    write = lambda: [(tmp_path / name).touch() for name in "ab"]  # noqa: E731
    gate.call(write, before_effect=lambda _: seen.append(sorted(os.listdir(tmp_path))))
    assert seen[0] == [] and seen[-1] == ["a"]


def test_reading_printing_and_importing_are_no_effects(tmp_path, monkeypatch):
    (tmp_path / "eager.py").write_text("open(__file__ + '.log', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)

    def task():
        with open(os.devnull, "w") as nowhere:
            print((tmp_path / "eager.py").read_text(), file=nowhere)
        return __import__("eager").__name__

    assert gate.call(task, before_effect=refuse) == "eager"


def test_another_thread_is_not_stopped_for_a_task(tmp_path):
    other = threading.Thread(target=(tmp_path / "theirs").touch)
    gate.call(lambda: (other.start(), other.join()), before_effect=refuse)
    assert os.listdir(tmp_path) == ["theirs"]
