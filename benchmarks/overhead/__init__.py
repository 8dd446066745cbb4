"""What the plugin, `protect()` and the rewrite cost when all is well.

python -m benchmarks overhead plugin     exits 1 if a target is missed
python -m benchmarks overhead protect    likewise
python -m benchmarks overhead submits    likewise
python -m benchmarks overhead scaling    likewise
python -m benchmarks overhead rewrite
"""

from benchmarks.harness.options import count, parser_for
from benchmarks.overhead import plugin, protect, rewrite, scaling, submits


def main() -> int | None:
    parser = parser_for(__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    part = parts.add_parser("plugin", description=plugin.__doc__)
    part.add_argument("--tasks", type=count, default=20_000, help="of the unrelated graph")
    part.add_argument("--products", type=count, default=20, help="in which rescues are counted")
    part = parts.add_parser("protect", description=protect.__doc__)
    part.add_argument("--tasks", type=count, default=50_000, help="of the trivial graph")
    part.add_argument("--rounds", type=count, default=1, help="of two runs with it and two without")
    part = parts.add_parser("submits", description=submits.__doc__)
    part.add_argument("--calls", type=count, default=2000, help="in each run")
    part.add_argument("--rounds", type=count, default=2, help="of two runs with it and two without")
    part = parts.add_parser("scaling", description=scaling.__doc__)
    part.add_argument("--tasks", type=count, default=10_000, help="on each cluster")
    part = parts.add_parser("rewrite", description=rewrite.__doc__)
    part.add_argument("--rounds", type=count, default=31, help="behind each median")
    options = vars(parser.parse_args())
    modules = {
        "plugin": plugin,
        "protect": protect,
        "submits": submits,
        "scaling": scaling,
        "rewrite": rewrite,
    }
    return modules[options.pop("part")].run(**options)
