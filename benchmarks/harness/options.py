"""The command line of a benchmark."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Collection


def parser_for(doc: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)


def count(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def factor(text: str) -> float:
    if not 0 < (number := float(text)) < math.inf:
        raise argparse.ArgumentTypeError("must be positive and finite")
    return number


def one_of(names: Collection[str]) -> Callable[[str], str]:
    """Like `choices`, which before Python 3.12 refuses an empty list of positional arguments."""

    def check(text: str) -> str:
        if text not in names:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(names)}")
        return text

    return check
