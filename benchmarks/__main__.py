"""`python -m benchmarks NAME [OPTIONS]` calls `main()` in the module of that name."""

from __future__ import annotations

import importlib
import pkgutil
import sys
from pathlib import Path
from types import ModuleType

USAGE = "usage: python -m benchmarks NAME [OPTIONS]    (NAME --help gives the options)"


def names() -> list[str]:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    return sorted({module.name for module in modules} - {"__main__", "harness"})


def load(name: str) -> ModuleType:
    return importlib.import_module(f"benchmarks.{name}")


def listing() -> str:
    summaries = {name: (load(name).__doc__ or "").strip().partition("\n")[0] for name in names()}
    return "\n".join([USAGE, "", *(f"  {name:18}{summary}" for name, summary in summaries.items())])


def main(arguments: list[str]) -> int | str | None:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(listing())
        return 0
    name = arguments[0].replace("-", "_")
    if name not in names():
        return f"no benchmark is called {arguments[0]!r}; choose from {', '.join(names())}"
    sys.argv = [f"python -m benchmarks {name}", *arguments[1:]]
    return load(name).main()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
