"""What the plugin and the rewrite cost work that has no use for them.

python -m benchmarks overhead plugin     exits 1 if a target is missed
python -m benchmarks overhead rewrite
"""

from benchmarks.harness.options import count, parser_for
from benchmarks.overhead import plugin, rewrite


def main() -> int | None:
    parser = parser_for(__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    part = parts.add_parser("plugin", description=plugin.__doc__)
    part.add_argument("--tasks", type=count, default=20_000, help="of the unrelated graph")
    part.add_argument("--products", type=count, default=20, help="in which rescues are counted")
    part = parts.add_parser("rewrite", description=rewrite.__doc__)
    part.add_argument("--rounds", type=count, default=31, help="behind each median")
    options = vars(parser.parse_args())
    return {"plugin": plugin, "rewrite": rewrite}[options.pop("part")].run(**options)
