import json
import math
import subprocess
import sys
from dataclasses import asdict

import pytest
from click.testing import CliRunner

from dask_ccam._cli import ccam
from dask_ccam._simulation.scenario import Scenario
from dask_ccam._simulation.strategies import standard_strategies


def simulate(options, *more):
    return CliRunner().invoke(ccam, ["simulate", *options.split(), *map(str, more)], catch_exceptions=False)


def results(options):
    return json.loads(simulate(options, "--json").output)


def test_the_defaults_and_what_they_show():
    found = results("--jobs 30")
    assert found["scenario"] == json.loads(json.dumps(asdict(Scenario())))
    assert (found["scenario"]["workers"], found["scenario"]["probability"]) == (50, 0.1)
    rows = found["strategies"]
    assert list(rows) == list(standard_strategies())
    assert all(row["mean"] <= row["p99"] and 0 < row["useful_share"] < 1 for row in rows.values())
    assert rows["uncoded"]["mean"] > 2 * max(rows["fixed"]["mean"], rows["adaptive"]["mean"])
    assert rows["uncoded"]["mean"] > rows["speculation"]["mean"] > rows["old-speculation"]["mean"]


def test_the_table_holds_the_same_figures_as_the_json():
    options = "--jobs 5 --strategy fixed --redundancy 1 --no-rescue --grid 2 2 --fault freeze --scattered"
    row = results(options)["strategies"]["fixed"]
    title, _, _, line, _, warning = simulate(options).output.splitlines()
    assert "frozen" in title and "2 x 2" in title and "p99" in warning
    figures = "{mean:.2f} {p99:.2f} {useful_share:.0%} {worker_seconds:.1f}".format(**row)
    assert line.split() == ["fixed", *figures.split(), "1.0"]


def test_a_thousand_workers():
    found = results("--workers 1000 --jobs 1")
    assert found["scenario"]["grid"] == [32, 25]
    assert all(row["worker_seconds"] > 800 * 2 for row in found["strategies"].values())


def test_the_plot(tmp_path):
    pytest.importorskip("matplotlib")
    assert simulate("--jobs 2 --plot", tmp_path / "plot.svg").exit_code == 0
    drawing = (tmp_path / "plot.svg").read_text()
    assert all(text in drawing for text in [*standard_strategies(), "99th percentile", "% useful"])


def test_a_plot_without_matplotlib_is_refused_before_simulating(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = simulate("--plot", tmp_path / "plot.png")
    assert result.exit_code == 1 and result.output.startswith("Error: --plot needs matplotlib")


@pytest.mark.parametrize(
    "options",
    [
        "--workers 0", "--workers 1.5", "--probability 1.5", "--probability nan", "--stragglers 51",
        "--stragglers -1", "--fault fire", "--slowdown 0.5", "--slowdown inf", "--onset -1", "--spell 0",
        "--spell 1e-9", "--stragglers 1 --spell 1", "--probability 1 --spell 1", "--grid 0 3",
        "--grid 100000 100000", "--block-seconds 0", "--block-seconds inf", "--jitter -1", "--jitter nan",
        "--chunk-size 0", "--chunk-size MB", "--block-size 5parsecs", "--bandwidth -1", "--bandwidth 1e999",
        "--load-seconds -1", "--strategy hope", "--redundancy -1", "--jobs 0", "--plot plot.txt",
        "--plot no-such-directory/plot.png",
    ],
)  # fmt: skip
def test_a_bad_option_is_named(options):
    result = simulate(options)
    assert result.exit_code == 2
    assert options.split()[0] in result.output.splitlines()[-1]


@pytest.mark.parametrize(
    "options, limit",
    [
        ("--workers 100000", "5000"), ("--grid 1000 1000", "100,000"), ("--jobs 1000000000", "at most"),
        ("--jobs 500 --workers 5000", "at most"), ("--jobs 500 --workers 1000 --redundancy 64", "at most"),
        ("--redundancy 1000000", "64"), ("--block-seconds 1e308", "86,400"),
        ("--block-seconds 1e-320", "1e-06"),
        ("--latency 1e300", "86,400"), ("--load-seconds 1e300", "86,400"), ("--onset 1e300", "86,400"),
        ("--jitter 1e300", "100"), ("--chunk-size 1e300", "1 TB"), ("--block-size 1e300", "1 TB"),
        ("--bandwidth 1", "86,400"), ("--spell 1 --fault freeze --probability 0.9999999", "at least"),
        ("--spell 0.03 --latency 80000", "at least"),
        ("--spell 0.03 --grid 300 300 --slowdown 1e4", "at least"),
    ],
)  # fmt: skip
def test_what_would_take_hours_is_refused_with_its_limit(options, limit):
    result = simulate(options)
    assert result.exit_code == 2
    assert options.split()[0] in result.output.splitlines()[-1] and limit in result.output.splitlines()[-1]


@pytest.mark.parametrize(
    "options",
    [
        "--block-seconds 86400 --jitter 100 --slowdown 1e4 --latency 86400 --load-seconds 86400",
        "--block-seconds 1e-6 --chunk-size 1 --block-size 1 --spell 1e-3",
        "--chunk-size 1TB --block-size 1TB --bandwidth 12MB --fault link --slowdown 1e4 --scattered",
    ],
)
def test_a_job_at_the_limits_ends(options):
    rows = results(f"--workers 4 --probability 0.5 --jobs 1 {options}")["strategies"]
    assert all(0 < row["mean"] < math.inf for row in rows.values())


def test_loading_the_command_does_not_load_the_simulator():
    code = "import sys, dask_ccam._cli; sys.exit(any('_simulation' in name for name in sys.modules))"
    subprocess.run([sys.executable, "-c", code], check=True)
