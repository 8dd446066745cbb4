"""Run one task in its thread, as its orders say."""

from __future__ import annotations

import io
import pickle
import traceback
from collections.abc import Callable
from functools import partial
from types import FrameType, TracebackType
from typing import Any

import cloudpickle
import numpy as np
from dask.sizeof import sizeof
from dask.typing import Key
from distributed import Reschedule, Worker

from dask_ccam import _events
from dask_ccam._codes import InaccurateDecode
from dask_ccam._compat.shuffle import is_own_error
from dask_ccam._compat.worker import TaskState
from dask_ccam._effects import gate
from dask_ccam._protocol import messages
from dask_ccam._protocol.messages import Findings, Orders
from dask_ccam._worker.confined import parent as confined
from dask_ccam._worker.confined.child import Job, Mishap, Spoiled
from dask_ccam._worker.confined.steps import Steps
from dask_ccam._worker.fingerprint import SCALARS, fingerprint
from dask_ccam._worker.mishaps import may_be_the_machines
from dask_ccam._worker.permits import EffectPermit, PermitClient
from dask_ccam._worker.witness import Witness
from dask_ccam._worker.writes import announcing

EMPTY_RECEIPT = 1000  # bytes
MAX_CALLS = 30  # of a stack

Outcome = tuple[bool, Any]  # whether the task returned, and what it returned or raised


class PermitRefused(BaseException):
    """This attempt may have no effect. No `except Exception` of the user's is to swallow that."""


def _past_our_frames(top: TracebackType | None) -> TracebackType | None:
    """Dask trims its own frames from the top of a traceback, and would stop at ours."""
    while top and top.tb_frame.f_globals.get("__name__") in (__name__, gate.__name__):
        top = top.tb_next
    return top


def calls_of_the_task(innermost: FrameType) -> list[str]:
    """Of a running attempt, the innermost last."""
    calls: list[str] = []
    for frame, line in traceback.walk_stack(innermost):
        if frame.f_globals.get("__name__") in (__name__, gate.__name__) or len(calls) == MAX_CALLS:
            break
        calls.append(f"{frame.f_code.co_name} ({frame.f_code.co_filename}:{line})")
    return calls[::-1]


class _SmallFile(io.BytesIO):
    """Ends a pickle as soon as it is too large."""

    limit = 0

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.limit:
            raise OverflowError
        return super().write(data)


def receipt_for(result: Any, limit: int) -> bytes | None:
    if type(result) in SCALARS:
        return receipt if len(receipt := pickle.dumps(result, 5)) <= limit else None
    file = _SmallFile()
    file.limit = limit
    try:
        if sizeof(result) > limit:  # it is shallow, and so cannot show that a result is small
            return None
        cloudpickle.dump(result, file, protocol=5)
    except Exception:  # then its holder is waited for
        return None
    return file.getvalue()


class Attempt:
    """Stands in for a task's `run_spec` while it runs."""

    is_coro = False

    def __init__(
        self, worker: Worker, ts: TaskState, orders: Orders, permits: PermitClient, witness: Witness
    ) -> None:
        self.spec: Any = ts.run_spec
        self._worker, self._orders, self._permits, self._witness = worker, orders, permits, witness
        self._witnessed = [worker.state.tasks[key] for key in orders.get("witness", ())]
        self._may = EffectPermit(permits, ts, orders["gate"] == "first") if "gate" in orders else None
        self.findings = Findings()
        self.spoiled: Spoiled | None = None
        self.changed_input: Key | None = None
        self.outcome: Outcome | None = None
        self.machine_may_have_failed = False
        self._run_of = {"key": ts.key, "run_id": ts.run_id}

    def __repr__(self) -> str:
        return repr(self.spec)

    def __call__(self, values: dict[Key, Any]) -> Any:
        orders = self._orders
        try:
            self._check_inputs(values)
            result = self._run(values)
        except InaccurateDecode:
            if "adopt_as" not in orders:
                raise
            self.findings["refused"] = True  # the scheduler finds another way, so this is no error to log
            return None
        except Spoiled as spoiled:
            self.spoiled = spoiled.with_traceback(None)
            raise Reschedule from None
        except (_events.Cancelled, PermitRefused):
            raise Reschedule from None  # it may have been asked for again meanwhile
        except BaseException as error:
            error.__traceback__ = _past_our_frames(error.__traceback__)
            self.machine_may_have_failed = may_be_the_machines(error)
            if "keep_outcome" in orders and not (isinstance(error, Reschedule) or is_own_error(error)):
                self.outcome = False, error
            raise
        if orders:
            self._describe(result)
        return result

    def _check_inputs(self, values: dict[Key, Any]) -> None:
        if self._witnessed:
            send = lambda digests: self._permits.ask_from_thread(messages.WITNESSED, digests=digests)  # noqa: E731
            self._witness.report([(ts, values[ts.key]) for ts in self._witnessed], send)
        for key, digest in self._orders.get("expect", ()):
            if digest is None or fingerprint(values[key]) != digest:
                self.changed_input = key
                raise Mishap(f"a task may have changed its input {key}")

    def _run(self, values: dict[Key, Any]) -> Any:
        if "instead" in self._orders:
            returned, value = pickle.loads(self._orders["instead"])
            if not returned:
                raise value
            return value
        if "confine" in self._orders:
            return self._run_confined(values)
        spec = self.spec
        if "announce" in self._orders and (spec := announcing(spec, self._announce)) is self.spec:
            self._announce()
        return gate.call(spec, values, before_effect=self._before_effect) if self._may else spec(values)

    def _announce(self) -> None:
        if self._permits.ask_from_thread(messages.PERMIT, writing=True, **self._run_of) is False:
            raise PermitRefused

    def _run_confined(self, values: dict[Key, Any]) -> Any:
        call: Callable[[], Any] = partial(self.spec, values)
        if (how := self._orders["confine"]) != "whole":
            call = steps = Steps(self.spec, values, trial=how == "trial")
            steps.unpack()
        given = [self.spec, *values.values()]
        # Within one process Dask hands over the client's own objects, and no copies.
        in_process = self._worker.address.startswith("inproc")
        lasting = given if in_process else [values[key] for key in self._orders.get("lasting", ())]
        result = confined.run(Job(call, lasting, given, self._worker))
        self.findings["confined"] = True
        return result

    def _before_effect(self, description: str) -> None:
        if self._may and not self._may(description):
            raise PermitRefused

    def _describe(self, result: Any) -> None:
        orders = self._orders
        if "keep_outcome" in orders:
            self.outcome = True, result
        if when := orders.get("digest"):
            digest = fingerprint(result) if when == "always" else self._witness.cheap_digest(result)
            if digest is not None:
                self.findings["digest"] = digest
        empty = result is None or (type(result) is np.ndarray and result.size == 0)
        if (limit := orders.get("receipt", EMPTY_RECEIPT * empty)) and (
            receipt := receipt_for(result, limit)
        ):
            self.findings["receipt"] = receipt
