"""What a report says as a real cluster's state changes."""

import contextlib

import dask.array as da
import numpy as np
from cluster_tools import ccam_cluster, start_worker, totals, until
from distributed import Event

import dask_ccam
from dask_ccam._views.headline import headline


@ccam_cluster(workers=0)
async def test_encoded_data_is_followed_from_healthy_to_gone_and_back(c, s):
    async def until_banner(problem, tone):
        await until(lambda: (now := headline(totals(s))).problem.startswith(problem) and now.tone == tone)
        return repr(await dask_ccam.report(c))

    async with contextlib.AsyncExitStack() as stack:

        async def join(node):
            name = f"gpu-node-0{node}.rack.example-worker-0"
            return await stack.enter_async_context(start_worker(s, name=name))

        workers = [await join(node) for node in range(1, 5)]
        encoded = await dask_ccam.encode(da.ones((60, 5), chunks=(20, 5)), redundancy=1)
        text = await until_banner("All 4 workers are healthy", "good")
        assert all(f"gpu-node-0{node}" in text for node in range(1, 5))

        for worker in workers[:3]:
            await worker.close()
        await until_banner("1 resident array degraded. The only worker is healthy", "warning")
        await until(lambda: "is degraded" in totals(s)["events"][-1]["message"])

        await workers[3].close()
        text = await until_banner("1 resident array awaiting recomputing. There are no workers", "warning")
        assert " 0 B" not in text and "can lose" not in text
        assert "gpu-node-04" in text and "127.0.0.1" not in text

        await join(5), await join(6)
        await until_banner("All 2 workers are healthy", "good")
        await until(lambda: any("has been repaired" in event["message"] for event in totals(s)["events"]))
        del encoded


@ccam_cluster(workers=2)
async def test_a_product_with_no_parity_has_a_row_with_its_progress_and_time(c, s, *workers):
    def hold_the_last(block, block_id=None):
        if block_id == (1, 0):
            Event("go").wait()
        return block

    a = da.ones((4, 4), chunks=(2, 4)).map_blocks(hold_the_last, meta=np.empty((0, 0)))
    result = c.compute(dask_ccam.matmul(a, np.eye(4), redundancy=0))
    await until(lambda: [row["done"] for row in totals(s)["products"]] == [1])
    assert "1 of 2  running " in repr(await dask_ccam.report(c))

    await Event("go").set()
    await result
    assert "2 of 2  took " in repr(await dask_ccam.report(c))
