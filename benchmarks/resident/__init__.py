"""Resident data: its size, the time of a step, coded training, and a long iteration.

python -m benchmarks resident storage
python -m benchmarks resident training    exits 1 if a target is missed
python -m benchmarks resident flatness    likewise
python -m benchmarks resident steps       likewise
"""

from benchmarks.harness.options import count, parser_for
from benchmarks.resident import flatness, steps, storage, training

PARTS = {
    "storage": (storage, {}),
    "training": (training, {"workers": 4, "rows": 1_000_000, "features": 100, "steps": 6}),
    "steps": (steps, {"pairs": 7}),
    "flatness": (flatness, {"workers": 4, "steps": 1000}),
}


def main() -> int | None:
    parser = parser_for(__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    for name, (module, defaults) in PARTS.items():
        part = parts.add_parser(name, description=module.__doc__)
        for option, default in defaults.items():
            part.add_argument(f"--{option}", type=count, default=default, help=f"default: {default:,}")
    options = vars(parser.parse_args())
    return PARTS[options.pop("part")][0].run(**options)
