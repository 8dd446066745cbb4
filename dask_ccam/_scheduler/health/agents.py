"""The scheduler's end of the agents: putting one on each worker, and hearing their pulses."""

from __future__ import annotations

import asyncio
import math
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key
from distributed import Status
from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic, new_id, time
from dask_ccam._compat.scheduler import SchedulerAdapter
from dask_ccam._protocol import messages
from dask_ccam._protocol.messages import Pulse
from dask_ccam._scheduler.health.links import idle_seconds
from dask_ccam._scheduler.health.profiles import Profiles
from dask_ccam._scheduler.health.speed import ANY_WORK, Effort
from dask_ccam._scheduler.history import History
from dask_ccam._versions import version_in
from dask_ccam._worker.agent import Agent


@dataclass
class AgentState:
    """One worker's agent, and what it said last."""

    hired: bool = False
    error: str = ""
    lacks_package: bool = False
    loading_since: float | None = None  # the package, which keeps it from answering
    paused_since: float | None = None
    disk_full_until: float = 0.0
    waiting: bool = False  # some task of its waits, as for a device, and does not compute
    idle_for: float = 0.0  # seconds in which it has had CPU time to spare
    running: dict[Key, float] = field(default_factory=dict)  # since when
    statuses: dict[Key, Any] = field(default_factory=dict)  # what running tasks say of themselves
    clogs: list[float] = field(default_factory=list)  # seconds that cancelled tasks should still take
    ghosts: set[Key] = field(default_factory=set)  # tasks taken from it that it may still be running
    lost: list[float] = field(default_factory=list)  # the ages of those whose copies have won
    strangers: set[Key] = field(default_factory=set)  # its running tasks that the plugin does not look after
    given_up: deque[int] = field(default_factory=lambda: deque(maxlen=tuning.LONG_HISTORY))  # ids of runs
    signature: str = field(default_factory=new_id)  # on its locks' leases


class Agents:
    """Puts an agent on each worker, feeds their pulses to the profiles, and sidelines the stragglers."""

    def __init__(self, adapter: SchedulerAdapter, profiles: Profiles, history: History) -> None:
        self.states: dict[str, AgentState] = {}
        self.failed: set[str] = set()  # workers that could not take an agent
        self.alike = False  # no worker is behind the others in any way
        self.silent_hosts: frozenset[str] = frozenset()  # with a worker that is unresponsive
        self.modules: list[str] = []  # that an agent imports as it starts, if marked tasks are to come
        self.handlers: dict[str, str] = {}  # that it adds for the features
        self.expects_marks = False
        self._adapter = adapter
        self._scheduler = adapter.scheduler
        self._profiles = profiles
        self._history = history
        self._id = new_id()
        self._hiring: dict[str, asyncio.Future[None]] = {}
        self._first_hired: float | None = None
        self._vanished: set[str] = set()
        self._listening = self._unread = False
        self._reviewed = 0.0
        self._renewed = self._last_busy = -tuning.LISTEN_AGAIN

    @property
    def interval(self) -> float:
        return max(tuning.PULSE_INTERVAL, len(self.states) / tuning.PULSES_PER_SECOND)

    @property
    def pulse_seldom(self) -> bool:
        return self.interval > tuning.PULSE_INTERVAL

    @property
    def ready(self) -> bool:
        """Whether enough agents have answered to start placing tasks."""
        if not self._hiring:
            return True
        return self._first_hired is not None and monotonic() > self._first_hired + tuning.HIRING_GRACE

    def add(self, ws: WorkerState) -> None:
        self.states[ws.address] = AgentState()
        self.alike = False
        self._profiles.add(monotonic(), ws.address, str(ws.name))
        # One that joins later is wanted at once, unless the jobs need those modules anyway.
        modules = self.modules if self.expects_marks or self._first_hired is None else []
        self._hiring[ws.address] = asyncio.ensure_future(self._hire(ws.address, modules))

    def remove(self, address: str) -> None:
        self.states.pop(address, None)
        self.failed.discard(address)
        if profile := self._profiles.workers.get(address):
            self._history.depart(address, profile.name)
        self._profiles.remove(address)
        if hiring := self._hiring.pop(address, None):
            hiring.cancel()
        if not self.states:
            self._first_hired = None

    def dismiss(self) -> None:
        for address, agent in list(self.states.items()):
            if agent.hired:
                self._adapter.send(address, messages.DISMISS, employer=self._id)
            self.remove(address)

    async def _hire(self, address: str, modules: list[str]) -> None:
        agent = self.states[address]
        try:
            await self._adapter.insist(address, "identity")
            agent.loading_since = monotonic()
            plugin = Agent(self._id, modules, self.handlers, address, agent.signature)
            await self._adapter.add_plugin(address, plugin)
        except Exception as error:
            agent.error = repr(error)  # all that is left of a handler's error is its text
            agent.lacks_package = "ModuleNotFoundError" in agent.error or "ImportError" in agent.error
            agent.lacks_package |= bool(version_in(agent.error))
        del self._hiring[address]
        agent.loading_since = None
        self._profiles.hear(monotonic(), address)
        if agent.error:
            self._complain(address)
            return
        agent.hired = True
        self._first_hired = self._first_hired or monotonic()
        if self._listening:
            self._listen(address, messages.LEASE)

    def running(self, ts: TaskState) -> Mapping[Key, float]:
        """The tasks that were last seen running on this one's worker, and since when."""
        agent = self.states.get(ts.processing_on.address) if ts.processing_on else None
        return agent.running if agent else {}

    def is_hired(self, address: str) -> bool:
        return address in self.states and self.states[address].hired

    def can_run(self, address: str, adopting: bool) -> bool:
        """Whether a worker can run our tasks and, if asked, file a result under another key."""
        return address not in self.failed or not (adopting or self.states[address].lacks_package)

    def complaint(self, address: str) -> str:
        agent = self.states[address]
        if agent.lacks_package:
            return f"Worker {address} cannot run dask_ccam; is the package installed there? {agent.error}."
        return f"Worker {address} refuses dask_ccam's agent: {agent.error}."

    def _complain(self, address: str) -> None:
        agent = self.states[address]
        said = any(self.states[other].error == agent.error for other in self.failed)
        self.failed.add(address)
        if version_in(agent.error):
            return  # `WorkerVersions` tells of all such workers at once
        if agent.lacks_package:
            self._adapter.warn(f"{self.complaint(address)} It gets none of its tasks.")
        elif not said:
            self._adapter.warn(f"{self.complaint(address)} Such workers run tasks as plain Dask does.")

    def _listen(self, address: str, lease: float, probe: bool = False) -> None:
        if self.states[address].hired:
            self._adapter.send(address, messages.LISTEN, interval=self.interval, lease=lease, probe=probe)

    def _to_probe(self, address: str) -> bool:
        profile, ws = self._profiles.workers[address], self._scheduler.workers[address]
        starved = profile.state == "slow" and profile.vigour < 1
        return starved and profile.probe_due(monotonic(), self._adapter.holds_up_readers(ws))

    def hear(self, address: str) -> None:
        if address in self.states:
            self._profiles.hear(monotonic(), address)

    def started(self, address: str, key: Key) -> None:
        """A task has its permit, which is sooner known than the pulses of a large cluster would show."""
        self.hear(address)
        if self.pulse_seldom and self._listening and address in self.states:
            self.states[address].running.setdefault(key, monotonic())

    def ask_for_pulse(self, address: str) -> None:
        profile = self._profiles.workers[address]
        if self._listening and self.states[address].hired and profile.asked <= profile.heard:
            profile.asked = monotonic()
            self._adapter.send(address, messages.PULSE_NOW)

    def alive(self, worker: str, wall: float, cpu: float) -> None:
        """The watchdog's word that a worker runs, though its event loop is late."""
        if worker in self.states:
            now = monotonic()
            self._profiles.hear(now, worker, cpu / wall)
            self._profiles.workers[worker].record_stall(now, wall, lag=wall)
            self._profiles.record_effort(worker, Effort(now, wall, cpu, 1.0, ANY_WORK))

    def pulse(self, worker: str, pulse: Pulse) -> None:
        agent, now = self.states.get(worker), monotonic()
        if agent is None:
            return
        self._profiles.hear(now, worker, pulse["cpu"] / pulse["wall"])
        agent.running = {key: now - age for key, age in pulse["running"]}
        agent.statuses = dict(pulse.get("statuses", ()))
        agent.clogs = [max(age, self.interval) for _, age in pulse["cancelled"]]
        agent.ghosts = {key for key, _ in (*pulse["cancelled"], *pulse.get("aside", ()))}
        agent.lost = list(pulse.get("lost", ()))
        slots = self._scheduler.workers[worker].nthreads
        if len(agent.lost) >= slots + messages.most_lost(slots):
            self._profiles.workers[worker].accuse(
                "slow", "tasks hang in all of its threads", now + tuning.LAPSE
            )
        if pulse.get("disk_full"):  # only another shuffle can show that it has room again
            agent.disk_full_until = now + tuning.LONGEST_PAUSE
            self._profiles.workers[worker].accuse("failing", "its disk is full", agent.disk_full_until)
        agent.waiting = pulse["busy"] - pulse["cpu"] > tuning.WAITING_THREADS * pulse["wall"]
        agent.strangers = set(pulse.get("strangers", ()))
        wall, stalled = pulse["wall"], pulse["lag"] > tuning.STALLED_SHARE * pulse["wall"]
        if stalled:
            self._profiles.workers[worker].record_stall(now, wall, pulse["lag"])
        if stalled or (pulse["busy"] > 0.9 * wall and pulse["kind"] != messages.REPEATING):
            kind = ANY_WORK if stalled else pulse["kind"]
            threads = max(1.0, pulse["busy"] / wall)
            self._profiles.record_effort(worker, Effort(now, wall, pulse["cpu"], threads, kind))
        else:
            self._profiles.record_rest(worker)
        # Transfers that arrive together share the receiver, and each looks that much slower.
        sharing = len({sender for sender, *_ in pulse["transfers"]})
        for sender, nbytes, seconds, finished in pulse["transfers"]:
            if sender in self.states:
                waited = min(agent.idle_for, self._profiles.workers[sender].responsive_for(now))
                pair = sender, worker
                self._profiles.links.record(now, pair, nbytes * sharing, seconds, waited, finished)
        for sender in pulse.get("unreachable", ()):
            if sender in self.states and self._profiles.answers(sender):
                self._profiles.links.record_failure(now, (sender, worker))
        load = 1.0 if stalled else self._profiles.load(now, pulse["cpu"] / wall)
        agent.idle_for = idle_seconds(agent.idle_for, wall, load)

    def review(self, busy: bool) -> None:
        """Keep the pulses coming while there is work, judge the workers, and sideline the stragglers."""
        now = monotonic()
        heartbeat = self._adapter.heartbeat_interval()
        if busy:
            self._last_busy = now
        # Many workers pulse seldom, and there is nothing new to judge in between.
        if busy and self._listening and now < self._reviewed + (self.interval - tuning.PULSE_INTERVAL) / 4:
            return
        listening = now < self._last_busy + tuning.LISTEN_LINGER
        for address, agent in self.states.items():
            seen = now - (time() - self._scheduler.workers[address].last_seen)
            # A worker that was not asked for pulses is only as late as its heartbeat.
            unasked = (
                not (self._listening and agent.hired) and self._profiles.state(address) != "unresponsive"
            )
            loading = agent.loading_since is not None and now < agent.loading_since + tuning.LONGEST_WAIT
            self._profiles.hear(
                now if loading or (unasked and now - seen < 2.5 * heartbeat) else seen, address
            )
            self._note_pause(address, agent, now)
        if listening != self._listening or (listening and now > self._renewed + tuning.LISTEN_AGAIN):
            self._listening, self._renewed = listening, now
            for address, agent in self.states.items():
                self._listen(address, messages.LEASE if listening else 0.0, busy and self._to_probe(address))
                if not listening:
                    agent.running, agent.statuses, agent.clogs, agent.ghosts = {}, {}, [], set()
                    agent.strangers, agent.lost = set(), []
        # After a stall of the scheduler's own, most pulses are still unread.
        self._unread = (
            now - self._reviewed > tuning.STALL + (self.interval - tuning.PULSE_INTERVAL) / 4
            and not self._unread
        )
        self._reviewed = now
        if self._unread:
            return
        for address in self._profiles.review(now, self.interval if listening else heartbeat):
            profile = self._profiles.workers[address]
            self._history.note(address, f"{profile.state}: {profile.reason or 'it has recovered'}")
        self._review_hosts()
        self.alike = not (
            self._profiles.links.slow
            or any(agent.clogs or agent.ghosts or not agent.hired for agent in self.states.values())
            or any(p.speed < 1 or p.state != "healthy" for p in self._profiles.workers.values())
        )
        suspects = frozenset(
            ws
            for address, ws in self._scheduler.workers.items()
            if self._profiles.state(address) != "healthy" and ws.status in (Status.running, Status.paused)
        )
        self._adapter.sideline(suspects if busy and not suspects >= self._scheduler.running else frozenset())

    def _note_pause(self, address: str, agent: AgentState, now: float) -> None:
        profile = self._profiles.workers[address]
        if self._scheduler.workers[address].status == Status.paused:
            agent.paused_since = agent.paused_since or now
            if now > agent.paused_since + tuning.PAUSE_GRACE:
                profile.accuse("paused", "it is short of memory", math.inf)
        elif agent.paused_since:
            agent.paused_since = profile.charge = None

    def _review_hosts(self) -> None:
        workers = self._scheduler.workers
        silent = Counter(workers[w].host for w in self.states if self._profiles.state(w) == "unresponsive")
        for host, count in silent.items():
            whole = count > 1 and count == sum(ws.host == host for ws in workers.values())
            if whole and host not in self._vanished:
                self._vanished.add(host)
                self._history.note("", f"host {host} has fallen silent with its {count} workers")
        self._vanished &= silent.keys()
        self.silent_hosts = frozenset(silent)
