"""One timed run of a job, with a progress bar, while a worker is struck by a fault."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

import click
import numpy as np

from dask_ccam._cli.demo.workloads import Computation

_WIDTH = 24


@dataclass
class WorkerFault:
    """Which worker to hold up during a run, how, and for how long."""

    victim: Callable[[], str | None]  # an address, or None while it is too early
    strike: Callable[[str], AbstractContextManager[object]]
    describe: Callable[[str], str]
    seconds: float


class _TerminalBar:
    """A progress bar, redrawn in place on a terminal. Anywhere else, a line for each change."""

    def __init__(self, label: str) -> None:
        self.done, self.note = 0.0, ""
        self._label, self._began = label, time.perf_counter()
        self._drawn: object = None

    def advance(self, done: float) -> None:
        self.done = done

    def draw(self, last: bool = False) -> None:
        live, elapsed = sys.stdout.isatty(), time.perf_counter() - self._began
        state = (int(10 * elapsed), self.note) if live else (int(2 * self.done), self.note)
        if last or (state != self._drawn and self.done < 1):
            self._drawn = state
            bar = "#" * round(_WIDTH * self.done)
            line = f"  {self._label:<10} [{bar:.<{_WIDTH}}] {elapsed:5.1f} s  {self.note}"
            click.echo(f"\r{line:<79}" if live else line.rstrip(), nl=last or not live)


def run(label: str, job: Computation, fault: WorkerFault | None) -> tuple[np.ndarray, float]:
    """The job's answer and its seconds.

    The job has a thread to itself. The fault stays in this one, where signals arrive, so that it ends
    however the demo does.
    """
    bar = _TerminalBar(label)
    outcome: Future[tuple[np.ndarray, float]] = Future()

    def work() -> None:
        began = time.perf_counter()
        try:
            outcome.set_result((job(bar.advance), time.perf_counter() - began))
        except BaseException as error:
            outcome.set_exception(error)

    thread, ends = threading.Thread(target=work, daemon=True), None
    with ExitStack() as struck:
        while not outcome.done():
            if fault and ends is None and (address := fault.victim()):
                struck.enter_context(fault.strike(address))
                ends, bar.note = time.perf_counter() + fault.seconds, fault.describe(address)
            elif ends is not None and time.perf_counter() > ends:
                struck.close()
                ends, bar.note = float("inf"), "waited until the fault ended"
            if thread.ident is None:  # only now, so that a fault can be there from the start
                thread.start()
            bar.draw()
            thread.join(0.01)
        answer = outcome.result()
        if fault and ends is None:
            bar.note = "done before the fault; raise --size"
        bar.advance(1)
        bar.draw(last=True)
    return answer


def check(label: str, answer: np.ndarray, expected: np.ndarray) -> None:
    if answer.shape != expected.shape or not np.allclose(answer, expected, rtol=1e-9, atol=0):
        raise click.ClickException(f"the answer of {label} differs from NumPy's")
