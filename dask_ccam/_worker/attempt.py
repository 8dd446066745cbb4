"""Run one task in its thread, as its orders say, and take evidence of its effects."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import TracebackType
from typing import Any

import numpy as np
from dask.sizeof import sizeof
from dask.typing import Key
from distributed import Reschedule
from distributed.protocol import pickle

from dask_ccam import _events
from dask_ccam._codes import InaccurateDecode
from dask_ccam._effects import evidence
from dask_ccam._protocol.messages import Effect, Findings, Orders
from dask_ccam._worker.fingerprint import fingerprint

MAX_RECEIPT = 16_000  # bytes; the scheduler keeps it for as long as the result is in memory


class PermitRefused(BaseException):
    """This attempt may have no effect. No `except Exception` of the user's is to swallow that."""


def _past_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    """Dask trims its own frames from the top of a traceback, and would stop at ours."""
    while traceback and traceback.tb_frame.f_globals.get("__name__") in (__name__, evidence.__name__):
        traceback = traceback.tb_next
    return traceback


class Attempt:
    """Stands in for a task's `run_spec` while it runs."""

    is_coro = False
    __slots__ = ("_may", "findings", "orders", "spec", "witnessed")

    def __init__(self, spec: Any, orders: Orders, may: Callable[[Effect], bool]) -> None:
        self.spec, self.orders, self._may = spec, orders, may
        self.findings = Findings()
        self.witnessed: dict[str, Effect] = {}

    def __repr__(self) -> str:
        return repr(self.spec)

    def __call__(self, values: dict[Key, Any]) -> Any:
        orders, findings = self.orders, self.findings
        if "witness" in orders:
            digests = [(key, fingerprint(values[key])) for key in orders["witness"]]
            findings["inputs"] = [(key, digest) for key, digest in digests if digest is not None]
        try:
            result = evidence.watch(self.spec, values, on_effect=self._about_to, findings=self.witnessed)
        except InaccurateDecode:
            if "adopt_as" not in orders:
                raise
            findings["refused"] = True  # the scheduler finds another way, so this is no error to log
            return None
        except (_events.Cancelled, PermitRefused):
            raise Reschedule from None  # it may have been asked for again meanwhile
        except BaseException as error:
            error.__traceback__ = _past_our_frames(error.__traceback__)
            raise
        if orders:
            self._describe(result)
        return result

    def _about_to(self, kind: str, description: str) -> None:
        when = self.orders.get("ask_before")
        if when and (kind == "file" or when != "file") and not self._may((kind, description)):
            raise PermitRefused

    def _describe(self, result: Any) -> None:
        if self.orders.get("witness_result") and (digest := fingerprint(result)) is not None:
            self.findings["result"] = digest
        empty = result is None or (type(result) is np.ndarray and result.size == 0)
        if empty or self.witnessed or self.orders.get("receipt"):
            with contextlib.suppress(Exception):  # then its holder is waited for
                if sizeof(result) <= MAX_RECEIPT and len(receipt := pickle.dumps(result)) <= MAX_RECEIPT:
                    self.findings["receipt"] = receipt
