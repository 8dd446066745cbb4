"""The benchmarks load and report. Nothing here is timed."""

import math
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))  # the benchmarks are not installed

from benchmarks import __main__ as entry  # noqa: E402
from benchmarks.fleet import command as fleet  # noqa: E402
from benchmarks.storm.command import table  # noqa: E402
from benchmarks.storm.measure import Cell  # noqa: E402


@pytest.fixture(autouse=True)
def restore_argv(monkeypatch):
    monkeypatch.setattr(sys, "argv", sys.argv[:])


def test_every_script_is_listed_with_a_summary(capsys):
    assert entry.main([]) == 0
    summaries = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()[2:])
    folder = ROOT / "benchmarks"
    scripts = {path.stem for path in folder.glob("[!_]*.py")}
    packages = {path.parent.name for path in folder.glob("*/__init__.py")}
    assert set(summaries) == scripts | packages - {"harness"} > {"storm", "jobs"}


@pytest.mark.parametrize("name", entry.names())
def test_help_describes_a_benchmark_without_running_it(name, capsys):
    with pytest.raises(SystemExit) as stop:
        entry.main([name, "--help"])
    assert stop.value.code == 0
    assert f"-m benchmarks {name}" in capsys.readouterr().out


def test_an_unknown_name_gets_the_known_ones():
    assert "'gale'" in entry.main(["gale"]) and "storm" in entry.main(["gale"])


@pytest.mark.parametrize(
    "arguments, cause",
    [("gale", "gale"), ("--runs 0", "--runs"), ("--scale nan", "--scale"), ("grid --engine spark", "wave")],
)
def test_a_bad_option_is_named_before_a_cluster_starts(arguments, cause, capsys):
    with pytest.raises(SystemExit) as stop:
        entry.main(["storm", *arguments.split()])
    assert stop.value.code == 2 and cause in capsys.readouterr().err.splitlines()[-1]


def test_the_table_gives_medians_and_hides_no_stuck_or_failed_run():
    cells = {
        "calm": Cell(2.0, [1.0, 1.5, 9.0], 0),
        "flaky": Cell(2.0, [2.0, 3.0, math.inf], 0),
        "kill": Cell(2.0, [2.0], 2),
    }
    assert table({"Six blocks": cells}).splitlines() == [
        "| Work | Plain Dask, all well | All well | Flaky | One killed |",
        "|---|---|---|---|---|",
        "| Six blocks | 2.0 s | 0.75 | 1.50 (1 of 3 stuck) | 2 of 3 failed |",
    ]


def test_a_target_bounds_the_median_and_the_worst_run():
    assert Cell(1.0, [0.9, 1.0, 1.5], 0).meets(1.0)
    assert not Cell(1.0, [0.9, 1.1, 1.2], 0).meets(1.0)
    assert not Cell(1.0, [0.9, 1.0, 1.6], 0).meets(1.0)
    assert not Cell(1.0, [0.9, 1.0], 1).meets(1.0)


@pytest.mark.parametrize(
    ("ratios", "text"),
    [
        ([1.0, 1.5, 1.1], "1.10"),
        ([1.0, 1.2, 3.5], "1.20 (1 of 3 stuck)"),
        ([3.1], "stuck"),
        ([1.0, math.nan], "1 of 2 fail"),
        ([math.nan], "fails"),
    ],
)
def test_the_fleets_table_hides_no_stuck_or_failed_run(ratios, text):
    assert list(fleet.table({("sweep", "dask"): {"hang": ratios}}, ["calm", "hang"]))[2:] == [
        f"| `sweep` | plain Dask |  | {text} |"
    ]
