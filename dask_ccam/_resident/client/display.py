"""The reprs of resident data. A status that is only a string is the state of data that has no blocks."""

from __future__ import annotations

from html import escape

from dask.utils import format_bytes

from dask_ccam._resident.spec import DatasetStatus
from dask_ccam._views.as_html import facts_table
from dask_ccam._views.wording import count


def as_text(title: str, facts: dict[str, object], status: DatasetStatus | str) -> str:
    if isinstance(status, str):
        facts = facts | {"state": status}
    else:
        facts = facts | {name: status["row"][name] for name in ("k", "n", "spare", "state")}
    return f"{title}<{', '.join(f'{name}={value}' for name, value in facts.items())}>"


def as_html(title: str, facts: dict[str, object], unit: str, status: DatasetStatus | str) -> str:
    rows = {name.capitalize(): value for name, value in facts.items()}
    bars = ""
    if isinstance(status, str):
        rows["State"] = status
    else:
        row = status["row"]
        rows |= {
            "Layout": f"{count(status['total'], unit)}, answered by any {row['k']} of {row['n']} workers",
            "Stored": format_bytes(row["nbytes"]) + "".join(f", also as {e}" for e in status["encodings"]),
            "Can lose now": count(row["spare"], "worker"),
            "State": status["loss"] or row["state"],
        }
        bars = _bars(status["bytes_by_worker"])
    return f"<div>{facts_table(title, rows.items())}{bars}</div>"


def _bars(bytes_by_worker: dict[str, int]) -> str:
    most = max([1, *bytes_by_worker.values()])
    cells = "".join(
        f"<tr><td>{escape(worker)}</td><td>{format_bytes(size)}</td>"
        f'<td><div style="background:#4c78a8;height:1em;width:{12 * size / most:.1f}em"></div></td></tr>'
        for worker, size in sorted(bytes_by_worker.items())
    )
    return f"<details><summary>By worker</summary><table>{cells}</table></details>"
