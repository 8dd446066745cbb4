"""Run the commands in docs/simulator.md again, and write their output and their plot into the manual.

    python benchmarks/simulator_docs.py [results.json]

With the results of `strategies.py`, the comparison with the real cluster is renewed as well.
"""

from __future__ import annotations

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "simulator.md"
SESSION = re.compile(r"^```console\n\$ ([^\n]+)\n.*?^```", re.MULTILINE | re.DOTALL)


def renew(session: re.Match[str], results: Path | None) -> str:
    program, *arguments = shlex.split(session[1])
    if program == "dask":
        arguments = ["-m", "dask", *arguments]
    elif results:
        arguments[-1] = str(results.resolve())
    else:
        return session[0]
    output = subprocess.check_output([sys.executable, *arguments], cwd=ROOT, text=True)
    return f"```console\n$ {session[1]}\n{output}```"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path, nargs="?")
    results = parser.parse_args().results
    PAGE.write_text(SESSION.sub(lambda session: renew(session, results), PAGE.read_text()))
