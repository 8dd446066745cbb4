"""The simulator beside a real cluster, in each cell of a run of `strategies`.

    python -m benchmarks strategies --json results.json
    python -m benchmarks simulator results.json

The simulator gets the weather and what was measured of one machine alone, just before each row: the time of
a block, of loading a chunk and of an empty task and job, the bandwidth and the speed of mixing. It gets no
time of a job that it is compared with.
"""

from __future__ import annotations

import json
import statistics
from pathlib import Path

from benchmarks.harness.options import parser_for
from dask_ccam._simulation.remedies import RescueRemedy
from dask_ccam._simulation.scenario import Scenario
from dask_ccam._simulation.strategies import Strategy
from dask_ccam._simulation.study import simulate

TOLERANCE = 0.25
JOBS = 200


def scenario_of(setup: dict, machine: dict, weather: str) -> Scenario:
    machine = dict(machine)
    del machine["calm_seconds"]
    onset = machine.pop("onset")
    slow = {"slowdown": setup["slowdown"]}
    faults = {
        "calm": {"probability": 0},
        "slow": {"stragglers": 1, **slow},
        "flaky": {"probability": setup["flaky_chance"], "spell": setup["flaky_spell"], **slow},
        "freeze": {"stragglers": 1, "fault": "freeze", "onset": onset},
        "link": {"stragglers": 1, "fault": "link", "slowdown": machine["bandwidth"] / setup["link_rate"]},
    }
    return Scenario(workers=setup["workers"], grid=tuple(setup["grid"]), **machine, **faults[weather])


def strategies_of(setup: dict) -> dict[str, Strategy]:
    return {
        "dask": Strategy(),
        "rescue": Strategy(remedy=RescueRemedy()),
        "replication": Strategy(copies=1, remedy=RescueRemedy()),
        "parity": Strategy(setup["parities"], remedy=RescueRemedy()),
        "auto": Strategy("auto", remedy=RescueRemedy()),
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("results", type=Path, help="from `strategies --json`")
    path = parser.parse_args().results
    try:
        results = json.loads(path.read_text())
        rows, setup = results["rows"], results["setup"]
        scenarios = [scenario_of(setup, row["machine"], row["weather"]) for row in rows]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{path} holds no results of `strategies`: {error!r}")
    errors = []
    print(f"{'':28}simulated  measured  ratio")
    for row, scenario in zip(rows, scenarios):
        study = simulate(scenario, {name: strategies_of(setup)[name] for name in row["cells"]}, JOBS)
        for name, cell in row["cells"].items():
            simulated = study.outcomes[name].summary()["median"]
            start = f"{row['weather']:8}{row['blocks']:7}{name:13}{simulated:9.2f}"
            if 2 * cell["stuck"] >= len(cell["runs"]):
                print(f"{start}{'>' + format(cell['median'], '.2f'):>10}  cut off, so not compared")
                continue
            ratio = simulated / cell["median"]
            errors.append(abs(ratio - 1))
            print(f"{start}{cell['median']:10.2f}{ratio:7.2f}{'  MISS' if errors[-1] > TOLERANCE else ''}")
    if errors:
        within = sum(error <= TOLERANCE for error in errors)
        print(
            f"\n{within} of {len(errors)} cells are within {TOLERANCE:.0%}; "
            f"the median error is {statistics.median(errors):.0%} and the largest {max(errors):.0%}"
        )
