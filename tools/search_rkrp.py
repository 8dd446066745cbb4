"""Search the default code's coefficients: `python -m tools.search_rkrp` rewrites their table.

The goal is the smallest amplification in the worst erasure pattern. Every pattern is a square submatrix
of the parity rows, whose determinant cannot change sign on the way downhill. So there are many local
minima, and the search polishes the best of many short descents.
"""

from __future__ import annotations

import argparse
import json
from itertools import combinations
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

from dask_ccam._codes import families
from dask_ccam._codes.code import Code, khatri_rao
from dask_ccam._codes.families import TABLE_FILE, table_key

MAX_BLOCKS = 16
REDUNDANCIES = (2, 3, 4)


class Patterns:
    """Every way to decode a group, and a smooth stand-in for the worst one's amplification."""

    def __init__(self, rows: int, columns: int, redundancy: int) -> None:
        self.rows, self.redundancy, self.k = rows, redundancy, rows * columns
        self._choices = [
            [np.array(list(combinations(range(n), size))) for n in (redundancy, self.k)]
            for size in range(1, min(redundancy, self.k) + 1)
        ]
        self.count = sum(len(used) * len(lost) for used, lost in self._choices)

    def sides(self, x: np.ndarray) -> list[np.ndarray]:
        return np.hsplit(x.reshape(self.redundancy, -1), [self.rows])

    def loss(self, x: np.ndarray, power: float) -> tuple[float, np.ndarray]:
        """The log of the `power`-norm of the squared amplifications, and its gradient."""
        left, right = self.sides(x)
        raw = khatri_rao(left, right)
        norms = np.linalg.norm(raw, axis=1, keepdims=True)
        parities = raw / norms

        solved = []
        for used, lost in self._choices:
            index = self.k * used[:, None, :, None] + lost[None, :, None, :]
            inverse = np.linalg.inv(parities.ravel()[index])
            gram = np.eye(used.shape[1]) + parities[used] @ parities[used].swapaxes(1, 2)
            weighed = inverse @ gram[:, None]
            solved.append((used, index, inverse, weighed, (weighed * inverse).sum(axis=-1) - 1))
        worst = max(squares.max() for *_, squares in solved)
        total = sum(((squares / worst) ** power).sum() for *_, squares in solved)

        slope = np.zeros_like(parities)
        for used, index, inverse, weighed, squares in solved:
            share = 2 * (squares / worst) ** (power - 1) / (worst * total)
            back = (share[..., None] * inverse).swapaxes(-1, -2)
            through_inverse = back @ weighed @ inverse.swapaxes(-1, -2)
            slope -= np.bincount(index.ravel(), through_inverse.ravel(), slope.size).reshape(slope.shape)
            np.add.at(slope, used, (back @ inverse).sum(axis=1) @ parities[used])
        slope = (slope - parities * (slope * parities).sum(axis=1, keepdims=True)) / norms
        slope = slope.reshape(self.redundancy, self.rows, -1)
        gradient = np.hstack([np.einsum("prc,pc->pr", slope, right), np.einsum("prc,pr->pc", slope, left)])
        return np.log(worst) + np.log(total) / power, gradient.ravel()

    def descend(self, x: np.ndarray, power: float, steps: int) -> tuple[float, np.ndarray]:
        try:
            found = minimize(self.loss, x, (power,), "L-BFGS-B", jac=True, options={"maxfun": steps})
        except np.linalg.LinAlgError:
            return np.inf, x
        return found.fun, found.x


def worst_amplification(code: Code, losses: int) -> float:
    """The largest amplification over every way to lose that many blocks."""
    patterns = combinations(range(code.n), code.n - losses)
    return max(float(code.amplification(arrived).max()) for arrived in patterns)


def search(rows: int, columns: int, redundancy: int, effort: float = 1) -> list[np.ndarray]:
    """The left and right coefficients of the parities."""
    patterns = Patterns(rows, columns, redundancy)
    rng = np.random.default_rng([rows, columns, redundancy])
    starts = max(2, int(effort * min(3 * rows * columns, 20_000 / patterns.count)))
    # A low power lets a descent jump over the walls where a pattern is singular.
    drawn = rng.standard_normal((starts, redundancy * (rows + columns)))
    tried = sorted((patterns.descend(x, 0.25, 80) for x in drawn), key=lambda found: found[0])
    polished = [patterns.descend(patterns.descend(x, 2, 60)[1], 16, 100) for _, x in tried[: 1 + starts // 8]]
    left, right = patterns.sides(min(polished, key=lambda found: found[0])[1])
    return [np.round(side / abs(side).max(axis=1, keepdims=True), 5) for side in (left, right)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--redundancy", type=int, nargs="+", default=REDUNDANCIES)
    path = Path(families.__file__).with_name(TABLE_FILE)
    table = json.loads(path.read_text())
    for redundancy in parser.parse_args().redundancy:
        for rows in range(2, MAX_BLOCKS + 1):
            for columns in range(1, min(rows, MAX_BLOCKS // rows) + 1):
                sides = search(rows, columns, redundancy)
                table[table_key(rows, columns, redundancy)] = [side.tolist() for side in sides]
    lines = (f'"{key}":{json.dumps(sides, separators=(",", ":"))}' for key, sides in table.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
