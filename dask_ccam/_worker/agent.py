"""The plugin's agent on each worker: it reports a pulse, watches tasks and files adopted results."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import importlib
import pkgutil
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from dask.typing import Key
from distributed import Worker, WorkerPlugin
from distributed.protocol import pickle

from dask_ccam import _events
from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic, process_time
from dask_ccam._compat.client import watched_gathers
from dask_ccam._compat.leases import signed_leases
from dask_ccam._compat.shuffle import is_out_of_disk
from dask_ccam._compat.worker import CANCELLED, Execute, Fetch, WorkerAdapter, rescheduled
from dask_ccam._effects import gate
from dask_ccam._protocol import messages
from dask_ccam._protocol.messages import ANY_WORK, Orders, Pulse, most_lost
from dask_ccam._worker.attempt import Attempt, Outcome, calls_of_the_task
from dask_ccam._worker.confined import parent as confined
from dask_ccam._worker.confined.child import Mishap, Raised, Spoiled
from dask_ccam._worker.permits import PermitClient
from dask_ccam._worker.watchdog import Watchdog
from dask_ccam._worker.witness import Digests, Witness

if TYPE_CHECKING:
    from dask_ccam._compat.worker import TaskState


def _ignore(**_: Any) -> None:
    """Left in place of a handler, because an unknown message would close the worker's stream."""


def _burn(seconds: float) -> None:
    data, deadline = bytes(1 << 18), monotonic() + seconds
    while monotonic() < deadline:
        hashlib.sha256(data)  # releases the GIL


def _kind(ts: TaskState) -> str:
    confined = "confine" in ((ts.annotations or {}).get(messages.NAME) or ())
    return messages.REPEATING if confined else ts.prefix


class Agent(WorkerPlugin):
    """Sends pulses, carries out the orders that come with a task, and files adopted results."""

    name = messages.NAME

    def __init__(
        self, employer: str, modules: list[str], requests: Mapping[str, str], address: str, signature: str
    ) -> None:
        """`address` is the one by which the scheduler knows the worker, and `signature` is for its leases."""
        self._employer, self._modules, self._address, self._signature = employer, modules, address, signature
        self._requests = requests

    def setup(self, worker: Worker) -> None:
        # Importing stalls the event loop, which in the middle of a job would look like a fault.
        for module in self._modules:
            importlib.import_module(module)
        confined.obstacle()
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self._adapter = WorkerAdapter(worker, self._execute, self._fetched)
        self._running: dict[Key, tuple[TaskState, float]] = {}
        self._lost: set[Key] = set()  # of those that are running
        self._may_start = asyncio.Event()
        self._may_start.set()
        self._watches: dict[Key, _events.Watch] = {}
        self._background: set[asyncio.Future[None]] = set()
        self._transfers: list[tuple[str, float, float, bool]] = []
        self._busy: defaultdict[str, float] = defaultdict(float)
        self._timer: asyncio.TimerHandle | None = None
        self._interval = self._lease = self._last = self._last_cpu = 0.0
        self._probe = (0.0, 0.0)
        self._watchdog = Watchdog(
            worker, self._address, lambda: (self._last, self._interval) if self._timer else None
        )
        self._permits = PermitClient(worker, self._address)
        self._witness = Witness()
        self._outcomes: deque[tuple[int, Outcome]] = deque(maxlen=2 * worker.state.nthreads)
        gate.install()
        signed_leases.acquire(self, self._signature)
        watched_gathers.acquire(worker.scheduler.address, messages.STUCK)  # for the clients that tasks use
        self._adapter.answer(messages.AWAIT_END, self._await_end)
        self._adapter.answer(messages.DIGEST, self._digest)
        self._adapter.answer(messages.STACKS, self._stacks)
        self._adapter.answer(messages.HALT, lambda: self._may_start.clear())
        for op, name in self._requests.items():
            self._adapter.answer(op, self._handler(name))
        self._handlers: dict[str, Callable[..., None]] = {
            messages.LISTEN: self._listen,
            messages.PULSE_NOW: self._pulse_now,
            messages.ABANDON: self._abandon,
            messages.HANG_UP: self._hang_up,
            messages.DISMISS: self._dismiss,
            messages.TELL: self._tell,
            messages.MAKE_ROOM: self._make_room,
            messages.LOST: lambda key: self._lost.update({key} & self._running.keys()),
            messages.GO_ON: lambda: self._may_start.set(),
        }
        worker.stream_handlers.update(self._handlers)

    def teardown(self, worker: Worker) -> None:
        if self._timer:
            self._timer.cancel()
        self._may_start.set()
        self._watchdog.stop()
        self._adapter.close()
        signed_leases.release(self)
        for op in self._handlers:
            worker.stream_handlers[op] = _ignore

    def _handler(self, function: str) -> Callable[..., Any]:
        """It is imported when it is first needed."""
        return lambda **fields: pkgutil.resolve_name(function)(self._adapter, **fields)

    def _dismiss(self, employer: str) -> None:
        if employer == self._employer:
            self._permits.dismissed = True
            watched_gathers.release(self._worker.scheduler.address)
            self._worker.plugins.pop(self.name, None)
            self.teardown(self._worker)

    def _abandon(self, senders: list[str], keys: list[Key]) -> None:
        """Stop fetching these keys from these senders; the scheduler has named others."""
        replaced = {self._adapter.sender_of(key) for key in keys}
        for sender in senders:
            # There is one transfer at a time from each sender, so a useless one holds up the next.
            if sender in replaced or self._adapter.fetches_in_vain(sender):
                self._adapter.abandon(sender)

    def _tell(self, key: Key, message: Any) -> None:
        if (watch := self._watches.get(key)) and (listener := watch.listener):
            watch.steered = True
            listener.told(message)

    def _listeners(self) -> dict[Key, _events.Listener]:
        return {key: listener for key, watch in self._watches.items() if (listener := watch.listener)}

    def _make_room(self, key: Key | None = None) -> None:
        def repeats(ts: TaskState) -> bool:
            orders = (ts.annotations or {}).get(messages.NAME, {})
            return "adopt_as" in orders or ("expect" in orders and "lent" not in orders)

        self._adapter.run_out_of_turn(repeats if key is None else lambda ts: ts.key == key)

    def _hang_up(self, peer: str) -> None:
        # A shuffle that has just been failed would connect again, until it has closed.
        self._loop.call_later(0.05, self._adapter.hang_up, peer)

    def _listen(self, interval: float, lease: float, probe: bool) -> None:
        now = monotonic()
        self._interval, self._lease = interval, now + lease
        # A sidelined worker gets no tasks by which to show that it has recovered.
        if probe and not self._running and not self._adapter.serving() and now > self._probe[1]:
            self._probe = (now, now + tuning.PROBE_SECONDS)
            threading.Thread(
                target=_burn, args=(tuning.PROBE_SECONDS,), name="ccam-probe", daemon=True
            ).start()
        if self._timer is None and lease:
            self._last, self._last_cpu = now, process_time()
            self._busy.clear()
            self._adapter.unreachable.clear()
            self._timer = self._loop.call_later(interval, self._beat)
            self._watchdog.wake()

    def _pulse_now(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._beat()

    def _beat(self) -> None:
        now, cpu = monotonic(), process_time()
        self._timer = self._loop.call_later(self._interval, self._beat) if now < self._lease else None
        busy, self._busy = self._busy, defaultdict(float)
        for key, (ts, started) in self._running.items():
            if key not in self._lost or self._adapter.has_slot(ts):
                busy[_kind(ts)] += now - max(started, self._last)
        if self._probe[1] > self._last:
            end = now if self._probe[1] > self._last + self._interval else self._probe[1]
            busy[ANY_WORK] += end - max(self._probe[0], self._last)
        transfers, self._transfers = self._transfers, []
        transfers += [self._describe(sender, fetch, False) for sender, fetch in self._adapter.fetches.items()]
        if sum(busy.values()) - (cpu - self._last_cpu) > tuning.WAITING_THREADS * (now - self._last):
            self._free_a_slot()
        ages = [(ts, now - started) for ts, started in self._running.values()]
        cancelled = [(ts, age) for ts, age in ages if ts.state in CANCELLED]
        pulse = Pulse(
            wall=now - self._last,
            cpu=cpu - self._last_cpu,
            lag=now - self._last - self._interval,
            busy=sum(busy.values()),
            kind=max(busy, key=lambda kind: (kind == messages.REPEATING, busy[kind]), default=ANY_WORK),
            running=[(ts.key, age) for ts, age in ages if ts.state not in CANCELLED],
            cancelled=[(ts.key, age) for ts, age in cancelled if self._adapter.has_slot(ts)],
            strangers=[
                key for key, (ts, _) in self._running.items() if messages.NAME not in (ts.annotations or {})
            ],
            transfers=transfers,
            statuses=[(key, listener.status()) for key, listener in self._listeners().items()],
        )
        if cancelled:
            pulse["aside"] = [(ts.key, age) for ts, age in cancelled if not self._adapter.has_slot(ts)]
            pulse["lost"] = [age for ts, age in cancelled if ts.key in self._lost]
        if is_out_of_disk(self._worker):
            pulse["disk_full"] = True
        if self._adapter.unreachable:
            pulse["unreachable"], self._adapter.unreachable = list(self._adapter.unreachable), set()
        self._last, self._last_cpu = now, cpu
        self._worker.batched_send({"op": messages.PULSE, "pulse": pulse})

    def _free_a_slot(self) -> None:
        """Of an attempt that has lost. A thread cannot be ended, but one that waits takes no CPU time."""
        lost = [ts for key in self._lost if (ts := self._running[key][0]).state in CANCELLED]
        holding = list(filter(self._adapter.has_slot, lost))
        if holding and len(lost) - len(holding) < most_lost(self._adapter.threads):
            self._adapter.step_aside(holding[0])

    def _stacks(self, keys: list[Key]) -> list[tuple[Key, list[str]]]:
        frames = self._adapter.frames()
        return [(key, calls_of_the_task(frames[key])) for key in keys if key in frames]

    def _describe(self, sender: str, fetch: Fetch, finished: bool) -> tuple[str, float, float, bool]:
        return sender, fetch.nbytes, monotonic() - fetch.started, finished

    def _fetched(self, sender: str, fetch: Fetch, values: Mapping[Key, object]) -> None:
        for listener in self._listeners().values():
            listener.fetched(values)
        if self._timer:
            self._transfers.append(self._describe(sender, fetch, True))

    async def _execute(self, ts: TaskState, execute: Execute) -> Any:
        started = monotonic()
        self._running[ts.key] = (ts, started)
        try:
            orders = (ts.annotations or {}).get(messages.NAME) or Orders()
            if "ask" in orders and not await self._permits.may_start(ts):
                return rescheduled(ts.key)
            if not self._may_start.is_set():
                await self._may_start.wait()
            return await self._execute_watched(ts, execute, orders)
        finally:
            del self._running[ts.key]
            self._lost.discard(ts.key)
            if self._timer:
                self._busy[_kind(ts)] += monotonic() - max(started, self._last)

    async def _await_end(self, key: Key, run_id: int) -> bytes | None:
        """The attempt's pickled outcome, if that was kept."""
        running = self._running.get(key)
        while running and self._running.get(key) is running:
            await asyncio.sleep(0.01)
        with contextlib.suppress(Exception):  # there is none, or it cannot be pickled
            return pickle.dumps(dict(self._outcomes)[run_id])
        return None

    async def _digest(self, keys: list[Key]) -> Digests:
        found: Digests = []
        for key in keys:
            result = self._adapter.in_memory(key)
            if result and not any(reader.key in self._running for reader in result[0].dependents):
                await asyncio.to_thread(self._witness.report, [result], found.extend)
        return found

    def _spoil(self, key: Key, run_id: int, why: Spoiled) -> None:
        news = {"reason": str(why), "final": not isinstance(why, Mishap), "raised": isinstance(why, Raised)}
        self._worker.batched_send({"op": messages.SPOILED, "key": key, "run_id": run_id, **news})

    async def _execute_watched(self, ts: TaskState, execute: Execute, orders: Orders) -> Any:
        spec, run_id = ts.run_spec, ts.run_id
        watched = self._adapter.runs_in_thread(ts)
        if not watched and "lent" in orders:
            self._worker.batched_send({"op": messages.CHANGED, "key": orders["expect"][0][0]})
            return rescheduled(ts.key)
        if not watched and ("confine" in orders or orders.get("expect")):
            self._spoil(ts.key, run_id, Spoiled("it is a coroutine, or runs in another executor"))
            return rescheduled(ts.key)
        attempt: Any = Attempt(self._worker, ts, orders, self._permits, self._witness)
        watch = self._watches[ts.key] = _events.Watch(cancelled=lambda: ts.state in CANCELLED)
        _events.watch.set(watch)
        if watched:
            ts.run_spec = attempt
        try:
            event = await execute()
        finally:
            del self._watches[ts.key]
            watch.listener = None  # the thread's context may outlive the task
            if ts.run_spec is attempt:
                ts.run_spec = spec
        if attempt.machine_may_have_failed and messages.NAME in (ts.annotations or {}):
            await self._permits.keep_error_back(ts, monotonic() - self._running[ts.key][1])
        findings = attempt.findings
        if watch.counts:
            findings["counts"] = dict(watch.counts)
        if watch.steered:
            findings["steered"] = True
        ts.metadata.pop(messages.NAME, None)
        if findings:
            ts.metadata[messages.NAME] = findings
        if attempt.outcome:
            self._outcomes.append((run_id, attempt.outcome))
        if attempt.changed_input is not None:
            self._worker.batched_send({"op": messages.CHANGED, "key": attempt.changed_input})
        if attempt.spoiled and "lent" not in orders:
            self._spoil(ts.key, run_id, attempt.spoiled)
        if "adopt_as" in orders and "refused" not in findings:
            adoption = asyncio.ensure_future(
                self._adopt(asyncio.current_task(), ts.key, orders, findings.get("digest"))
            )
            self._background.add(adoption)
            adoption.add_done_callback(self._background.discard)
        return event

    async def _adopt(
        self, execution: asyncio.Task[Any] | None, source: Key, orders: Orders, digest: int | None
    ) -> None:
        assert execution
        await asyncio.wait([execution])  # by then the worker has stored the result, if there is one
        # Tasks here may read the value as soon as it is filed, so the scheduler has its say before.
        if "offer" in orders and not (
            source in self._worker.data
            and await self._permits.ask(messages.OFFER, source=source, digest=digest)
        ):
            return
        keys = orders.get("parts") or [orders["adopt_as"]]
        while source in self._worker.data and (busy := list(filter(self._adapter.in_flight, keys))):
            for sender in filter(None, map(self._adapter.sender_of, busy)):
                self._adapter.abandon(sender)
            await asyncio.sleep(0.001)
        if source in self._worker.data:
            result: Any = self._worker.data[source]
            values = result if "parts" in orders else [result]
            filed = [(key, self._adapter.store(key, value)) for key, value in zip(keys, values)]
            self._worker.batched_send({"op": messages.ADOPTED, "source": source, "filed": filed})
