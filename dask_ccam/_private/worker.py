"""A worker's part in a private product: multiply what comes over one connection, and keep nothing."""

from __future__ import annotations

import asyncio
from typing import Any

from distributed.comm import Comm
from distributed.protocol import to_serialize

from dask_ccam._kernels.modular import ModularProduct, Residues


async def multiply_shares(comm: Comm) -> None:
    """Reply to each step, with the product after a prime's last. It ends when the client hangs up."""
    product: ModularProduct | None = None

    def multiply(step: dict[str, Any]) -> list[Any] | None:
        nonlocal product
        left, right = Residues(*step["left"]), Residues(*step["right"])
        product = product or ModularProduct(left.low.shape[0], right.low.shape[1], step["prime"])
        product.add(left, right)
        if not step["last"]:
            return None
        answer, product = product.result(), None
        return [to_serialize(plane) for plane in answer]

    async def read() -> dict[str, Any] | None:
        try:
            return await comm.read()
        except OSError:
            return None

    reading = asyncio.ensure_future(read())
    try:
        while step := await reading:
            reading = asyncio.ensure_future(read())  # the next step arrives during this one
            await comm.write({"answer": await asyncio.to_thread(multiply, step)})
    except OSError:
        pass  # the client has enough answers
    finally:
        reading.cancel()
