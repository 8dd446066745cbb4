"""A report as text, HTML and JSON."""

import json
from html.parser import HTMLParser

import pytest
import synthetic

from dask_ccam._api.report import Report
from dask_ccam._views import content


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
    headline = content.headline(synthetic.snapshot(workers, frozen=frozen, slow=slow))
    assert (headline.problem, headline.tone) == (problem, tone)
    assert "5 blocks decoded from parity, 2 tasks rescued" in headline.response


def test_lost_data_is_never_under_a_green_headline():
    snapshot = synthetic.snapshot(frozen=())
    snapshot["residents"][0]["state"] = "lost"
    assert content.headline(snapshot)[::2] == ("1 resident array lost. All 8 workers are healthy", "bad")


@pytest.mark.parametrize("form", [repr, Report._repr_html_])
def test_both_forms_say_everything(form):
    text = form(Report(synthetic.snapshot()))
    for fact in ("silent for 9.0 s", "5 of 8, needs 6", "degraded", "2 (asked: auto)", "straggled", "25%"):
        assert fact in text


def test_a_large_cluster_is_cut_down_with_its_stragglers_first():
    lines = repr(Report(synthetic.snapshot(1000, frozen=(999,)))).splitlines()
    assert len(lines) < 100 and "  and 936 more" in lines
    assert lines[lines.index("Workers") + 2].split()[:2] == ["999", "unresponsive"]


def test_no_string_becomes_markup():
    markup = '"><i>\x1b[2J'
    snapshot = synthetic.snapshot(name=lambda index: markup)
    for rows in (
        snapshot["workers"].values(),
        *map(snapshot.get, ("groups", "products", "residents", "events")),
    ):
        for row in rows:
            row.update({key: markup for key in row if isinstance(row[key], str) and key != "state"})
    report, tags, parser = Report(snapshot), set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.feed(report._repr_html_())
    assert tags == {"div", "span", "table", "tr", "th", "td"}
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
    assert content.seconds(seconds) == text
