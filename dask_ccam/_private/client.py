"""Send each share to one worker, and finish on the first answers that decode.

A share is never a Dask key, so nothing that moves, copies or spills keys can reach it. It lasts as long
as the connection that carries it.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Collection
from typing import Any

import numpy as np
from distributed import Client
from distributed.comm import Comm
from distributed.protocol import to_serialize

from dask_ccam._compat.direct import open_channel, raise_if_error
from dask_ccam._kernels.modular import Residues
from dask_ccam._private.plan import Parties
from dask_ccam._private.shares import Coefficients, Dealer
from dask_ccam._private.worker import multiply_shares
from dask_ccam._resident.spec import DataLost
from dask_ccam._versions import version_in

MEMBERSHIP_INTERVAL = 1.0  # seconds between asking which workers the scheduler has given up on


class Exchange:
    """One private product in flight. The first workers to pick up get the shares."""

    def __init__(self, client: Client, dealer: Dealer, parties: Parties, withheld: Collection[int]) -> None:
        self._client = client
        self._dealer = dealer
        self._candidates = parties.candidates(dealer.plan.shares)
        self._undealt = deque(share for share in range(dealer.plan.shares) if share not in withheld)
        self._holders: dict[str, str] = {}  # by party, and never taken back
        self._conversations: dict[str, asyncio.Task[None]] = {}
        self._failures: dict[str, str] = {}
        self._mismatch = ""
        self._next_step = dict.fromkeys(self._undealt, 0)  # of each share that may still be sent
        self._coefficients: dict[int, asyncio.Future[Coefficients]] = {}
        self._answers: dict[int, list[Residues]] = {}
        self._complete: list[int] = []

    async def run(self) -> np.ndarray:
        self._conversations = {
            address: asyncio.create_task(self._converse(address)) for address in self._candidates
        }
        try:
            basis = await self._enough_answers()
            product = await asyncio.to_thread(self._dealer.decode, self._answers, basis)
        finally:
            for conversation in self._conversations.values():
                conversation.cancel()
            await asyncio.gather(*self._conversations.values(), return_exceptions=True)
            self._coefficients.clear()
        # Checked last, which gives the spare answers time to arrive.
        if not await asyncio.to_thread(self._dealer.agree, self._answers, basis):
            raise ArithmeticError(
                "The answers to a private product do not match each other, so one of these workers "
                f"computed wrongly: {', '.join(self._holders.values())}"
            )
        return product

    async def _enough_answers(self) -> list[int]:
        needed = self._dealer.plan.code.needed
        while len(self._complete) < needed:
            running = {address: task for address, task in self._conversations.items() if not task.done()}
            if len(self._complete) + self._answers_to_come(running) < needed:
                if self._mismatch:
                    raise RuntimeError(self._mismatch)
                raise DataLost(
                    f"A private product needs {needed} answers, and more workers failed than "
                    f"redundancy={self._dealer.plan.spares} covers. Nothing is kept; call it again."
                    + "".join(f"\n{address}: {reason}" for address, reason in self._failures.items())
                )
            done, _ = await asyncio.wait(
                running.values(), timeout=MEMBERSHIP_INTERVAL, return_when=asyncio.FIRST_COMPLETED
            )
            if not done:
                # The connection to a frozen worker stays open for ever.
                for address in running.keys() - (await self._client.scheduler.ncores()).keys():
                    self._failures[address] = "it has left the cluster"
                    running[address].cancel()
        return self._complete[:needed]

    def _answers_to_come(self, running: Collection[str]) -> int:
        working = sum(address in running for address in self._holders.values())
        yet_to_pick_up = {self._candidates[address] for address in running} - self._holders.keys()
        return working + min(len(yet_to_pick_up), len(self._undealt))

    async def _converse(self, address: str) -> None:
        try:
            comm = await open_channel(self._client, address, multiply_shares)
            try:
                if self._undealt and (party := self._candidates[address]) not in self._holders:
                    self._holders[party] = address
                    await self._send_share(comm, self._undealt.popleft())
            finally:
                comm.abort()  # closing would wait for a frozen worker to read
        except Exception as error:
            self._failures[address] = f"{type(error).__name__}: {error}"
            if version_in(str(error)):
                self._mismatch = str(error)

    async def _send_share(self, comm: Comm, share: int) -> None:
        self._answers[share] = []
        try:
            for index in range(len(self._dealer.steps)):
                await comm.write(await self._message(share, index), on_error="raise")
                if index:  # one step ahead, so that the worker need not wait
                    await self._receive(comm, share)
            await self._receive(comm, share)
        finally:
            del self._next_step[share]
        self._complete.append(share)

    async def _message(self, share: int, index: int) -> dict[str, Any]:
        step = self._dealer.steps[index]
        if index not in self._coefficients:
            self._coefficients[index] = asyncio.ensure_future(
                asyncio.to_thread(self._dealer.coefficients, step)
            )
        coefficients = await asyncio.shield(self._coefficients[index])
        self._next_step[share] = index + 1
        slowest = min(self._next_step.values())
        self._coefficients = {i: future for i, future in self._coefficients.items() if i >= slowest}
        factors = await asyncio.to_thread(self._dealer.share, share, step, coefficients)
        left, right = ([to_serialize(plane) for plane in factor] for factor in factors)
        return {"prime": step.prime, "last": step.last, "left": left, "right": right}

    async def _receive(self, comm: Comm, share: int) -> None:
        raise_if_error(reply := await comm.read())
        if reply["answer"]:
            self._answers[share].append(Residues(*reply["answer"]))
