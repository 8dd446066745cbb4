"""What the plots are given to draw."""

import synthetic

from dask_ccam._views.dashboard import columns


def test_rows_follow_the_names_and_mark_stragglers():
    frame = columns.plot_data(synthetic.snapshot(12, frozen=(10,), slow=(2,), name="w{}".format))
    assert frame.workers["label"][:3] == ["w0", "w1", "w2 slow"]
    assert frame.workers["label"][9:] == ["w9", "w10 unresponsive", "w11"]
    assert frame.silences == {"row": [10], "left": [-9.0]}
    assert set(frame.spans) == {"other", "plain", "parity", "decode", "cancelled", "rescued"}
    assert len(frame.groups["at"]) == 7


def test_a_large_cluster_is_cut_down_but_keeps_its_stragglers():
    frame = columns.plot_data(synthetic.snapshot(1000, frozen=(999,), slow=(500,), rounds=15))
    assert (frame.rows, frame.hidden_workers) == (columns.MOST_ROWS, 1000 - columns.MOST_ROWS)
    assert frame.workers["label"][-2:] == ["500 slow", "999 unresponsive"]
    assert sum(len(spans["task"]) for spans in frame.spans.values()) == columns.MOST_SPANS
    assert len(frame.spans["cancelled"]["task"]) == 2  # running tasks are the last to be dropped


def test_an_idle_cluster_keeps_showing_its_last_job():
    snapshot = synthetic.snapshot(frozen=())
    later = columns.plot_data(snapshot | {"time": synthetic.NOW + 3600})
    assert later.spans == columns.plot_data(snapshot).spans
    assert later.idle > 3600 and later.window == 20


def test_a_worker_that_left_keeps_its_tasks():
    snapshot = synthetic.snapshot()
    del snapshot["workers"][synthetic.address(0)]
    frame = columns.plot_data(snapshot)
    assert frame.workers["label"][-1] == "127.0.0.1:40000 gone"
    assert frame.spans["rescued"]["top"] == [7 - 0.4]


def test_a_dead_worker_keeps_its_name_beside_the_one_that_replaced_it():
    snapshot = synthetic.eventful(name=lambda index: "alice" if index < 2 else f"w{index}")
    labels = columns.plot_data(snapshot).workers["label"]
    assert (labels[0], labels[-1]) == ("alice", "alice gone")


def test_threads_get_a_lane_each():
    span = {"worker": synthetic.address(0), "task": "t", "kind": "plain", "running": False}
    times = [(-9, -5), (-8, -2), (-5.02, -1)]  # the last overlaps the first only by clock error
    timeline = [span | {"start": synthetic.NOW + a, "stop": synthetic.NOW + b} for a, b in times]
    spans = columns.plot_data(synthetic.snapshot() | {"timeline": timeline}).spans["plain"]
    assert (spans["top"], spans["bottom"]) == ([-0.4, 0, -0.4], [0, 0.4, 0])


def test_workers_that_left_are_in_the_order_of_their_names():
    snapshot = synthetic.snapshot(3, frozen=(), name=["w10", "w9", "w1"].__getitem__)
    snapshot["departed"] = {address: row["name"] for address, row in snapshot["workers"].items()}
    labels = columns.plot_data(snapshot | {"workers": {}}).workers["label"]
    assert labels == ["w1 gone", "w9 gone", "w10 gone"]
