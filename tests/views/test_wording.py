"""A report as text, HTML and JSON."""

import json
from html.parser import HTMLParser

import pytest
import synthetic
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_ccam._api.report import Report
from dask_ccam._protocol.snapshot import empty
from dask_ccam._views import wording
from dask_ccam._views.headline import headline as headline_of


@pytest.mark.parametrize(
    ("workers", "frozen", "slow", "problem", "tone"),
    [
        (0, (), (), "There are no workers", ""),
        (8, (), (), "All 8 workers are healthy", "good"),
        (8, (3,), (), "Worker 3 is unresponsive: silent for 9.0 s", "bad"),
        (12, (), (10, 2, 5), "Workers 2, 5 and 10 are slow", "warning"),
        (50, (40,), range(20), "Worker 40 is unresponsive; 20 workers are slow", "bad"),
    ],
)
def test_the_headline_names_the_problem(workers, frozen, slow, problem, tone):
    headline = headline_of(synthetic.snapshot(workers, frozen=frozen, slow=slow) | {"residents": []})
    assert (headline.problem, headline.tone) == (problem, tone)
    assert "5 blocks decoded from parity, 2 tasks rescued" in headline.response


def test_lost_data_is_never_under_a_green_headline():
    snapshot = synthetic.snapshot(frozen=())
    snapshot["residents"][0]["state"] = "lost"
    assert headline_of(snapshot)[::2] == ("1 resident array lost. All 8 workers are healthy", "bad")


@pytest.mark.parametrize("form", [repr, Report._repr_html_])
def test_both_forms_say_everything(form):
    text = form(Report(synthetic.snapshot()))
    for fact in ("silent for 9.0 s", "5 of 8, needs 6", "degraded", "2 (asked: auto)", "straggled", "25%"):
        assert fact in text


@pytest.mark.parametrize("state", ["degraded", "repairing", "recomputing"])
@pytest.mark.parametrize("workers", [0, 8])
def test_data_at_risk_is_never_under_a_green_headline(state, workers):
    snapshot = synthetic.snapshot(workers, frozen=())
    snapshot["residents"][0]["state"] = state
    headline = headline_of(snapshot)
    words = "awaiting recomputing" if (state, workers) == ("recomputing", 0) else state
    assert headline.problem.startswith(f"1 resident array {words}. ") and headline.tone == "warning"


@pytest.mark.parametrize("state", ["healthy", "encoding"])
def test_sound_data_stays_out_of_the_headline(state):
    snapshot = synthetic.snapshot(frozen=())
    snapshot["residents"][0]["state"] = state
    assert headline_of(snapshot)[::2] == ("All 8 workers are healthy", "good")


def test_the_longest_wait_is_in_the_headline_with_its_remedy():
    waiting = [synthetic.wait(1, seconds=2, reason="other"), synthetic.wait(2, task=7)]
    headline = headline_of(synthetic.snapshot(frozen=()) | {"waiting": waiting, "residents": []})
    assert headline.tone == "warning"
    assert headline.wait == (
        "Waiting for 2 tasks, longest for ('export-3f2a9c', 7) on worker 2: it has started and may have "
        "effects. Remedy: mark its function with dask_ccam.repeatable if it may run twice at once."
    )


def test_many_waits_with_one_reason_do_not_hide_another():
    waiting = [synthetic.wait(task=task) for task in range(500)]
    waiting.append(synthetic.wait(seconds=1, reason="it has no nanny", remedy="start one"))
    text = repr(Report(synthetic.snapshot() | {"waiting": waiting}))
    assert "and 499 more" in text and "Why: it has no nanny\n    Remedy: start one" in text


def test_many_rescues_do_not_hide_a_fence():
    messages = ["unresponsive: silent for 1.0 s", "fenced"]
    for index in range(50):
        messages += [f"moved ('x-{synthetic.TOKEN}', {index}) to another worker", f"copied f-{index:032x}"]
    events = [synthetic.event(0, synthetic.address(3), text) for text in messages]
    lines = repr(Report(synthetic.snapshot() | {"events": events})).splitlines()
    assert [line.split("3       ")[1] for line in lines[lines.index("Latest events") + 2 :]] == [
        "copied f-000000 (and 49 like it)",
        "moved ('x-3f2a9c', 49) to another worker (and 49 like it)",
        "fenced",
        "unresponsive: silent for 1.0 s",
    ]


@pytest.mark.parametrize("form", [repr, Report._repr_html_])
def test_both_forms_show_every_remedy_product_and_kind_of_data(form):
    text = form(Report(synthetic.eventful(name="w{}".format)))
    facts = ["7 tasks rescued by another worker (4 moved, 3 copied)", "9 chunks rebuilt", "1 worker fenced"]
    facts += ["2 shuffles restarted", "6 decodes refused", "Why: it is marked once", "dask_ccam.repeatable"]
    facts += ["30 of 48", "running 16.0 s", "48 of 48", "took 3.5 s", "none (asked: auto)"]
    facts += ["1 persisted collection recomputing", "promoted 6 of 8", "2 workers, 1 host", "12 times"]
    assert [fact for fact in facts if fact not in text] == []


def test_a_calm_report_leaves_out_what_is_zero_or_empty():
    workers = synthetic.snapshot(2, frozen=())["workers"]
    assert repr(Report(empty() | {"workers": workers})).splitlines() == [
        "All 2 workers are healthy",
        "Nothing has been decoded or rescued.",
        "",
        "Workers",
        "  worker  state    speed  median task  p95",
        "  0       healthy  1.07x  1.2 s        1.7 s",
        "  1       healthy  1.02x  1.3 s        1.8 s",
    ]


def short_names(names, most=24):
    snapshot = synthetic.snapshot(len(names), frozen=(), name=names.__getitem__, rounds=0)
    short = wording.short_names(snapshot, most)
    return [short[address] for address in snapshot["workers"]]


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (
            [f"gpu-node-0{node}.rack.example-worker-0" for node in (1, 2, 3)],
            [f"gpu-node-0{node}...e-worker-0" for node in (1, 2, 3)],
        ),
        (
            [f"a-very-long-cluster-name-rack{rack}-in-a-long-domain.example" for rack in (1, 2)],
            [f"...e-rack{rack}-in-a-long-..." for rack in (1, 2)],
        ),
        ([synthetic.address(0), "tls://name"], ["127.0.0.1:40000", "tls://name"]),
    ],
)
def test_a_short_name_keeps_the_part_that_differs(names, labels):
    assert short_names(names) == labels


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(st.sampled_from(["a" * 20, "b", ".", "1"])).map("".join) | st.integers(0, 2)))
def test_no_two_workers_look_alike(names):
    assert len(set(short_names(names, most=18))) == len(names)


def test_a_dead_worker_keeps_its_name():
    text = repr(Report(synthetic.eventful(name="w{}".format)))
    assert "w0      left the cluster" in text and "127.0.0.1" not in text


def test_a_large_cluster_is_cut_down_with_its_stragglers_first():
    lines = repr(Report(synthetic.snapshot(1000, frozen=(999,)))).splitlines()
    assert len(lines) < 110 and "  and 936 more" in lines
    assert lines[lines.index("Workers") + 2].split()[:2] == ["999", "unresponsive"]


def test_no_string_becomes_markup():
    markup = '"><i>\x1b[2J'
    snapshot = synthetic.eventful(name=lambda index: markup)
    for rows in (
        snapshot["workers"].values(),
        *map(snapshot.get, ("jobs", "groups", "products", "residents", "events", "waiting")),
    ):
        for row in rows:
            row.update({key: markup for key in row if isinstance(row[key], str) and key != "state"})
    report, tags, parser = Report(snapshot), set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.feed(report._repr_html_())
    assert tags == {"div", "span", "table", "tr", "th", "td", "details", "summary"}
    assert "\x1b" not in repr(report) and r"<i>\x1b[2J" in repr(report)


def test_to_dict_is_strict_json_and_a_copy():
    snapshot = synthetic.snapshot()
    snapshot["groups"] = tuple(snapshot["groups"])
    snapshot["workers"][synthetic.address(0)]["speed"] = float("nan")
    report = Report(snapshot)
    report.to_dict()["workers"].clear()
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False)) == report.to_dict()
    assert len(report.to_dict()["workers"]) == 8 and "nan" not in repr(report)


@pytest.mark.parametrize(
    ("seconds", "text"), [(None, "-"), (0, "0 s"), (0.0012, "1.2 ms"), (0.9999, "1.0 s"), (1234.5, "1,234 s")]
)
def test_seconds(seconds, text):
    assert wording.seconds(seconds) == text
