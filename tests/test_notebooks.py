"""Execute the notebooks."""

import re
from pathlib import Path

import nbformat
import pytest
import quiet
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_notebook_is_stored_with_a_plot_and_no_complaint(path):
    notebook = nbformat.read(path, as_version=4)
    assert any("image/png" in output.get("data", {}) for output in outputs(notebook))
    assert not [each for each in outputs(notebook) if "ename" in each or each.get("name") == "stderr"]
    assert "plain dask" in "".join(cell.source for cell in notebook.cells).lower()


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, marks=[] if path.stem == "quick-start" else pytest.mark.slow) for path in NOTEBOOKS],
    ids=lambda path: path.name,
)
def test_notebook_runs_quietly_and_plots(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = []

    log, until_a_fault = tmp_path / "warnings.log", []
    ends_a_worker = quiet.ends_a_worker("".join(c.source for c in notebook.cells if c.cell_type == "code"))

    def complaints():
        printed = (output.text for output in outputs(notebook) if output.get("name") == "stderr")
        # ipykernel may leave the task of its own shutdown pending.
        return [
            each for each in quiet.complaints(log, "".join(printed)) if "Kernel.dispatch_control" not in each
        ]

    def before(cell, cell_index):
        if ends_a_worker and re.search(r"testing\.(kill|freeze)", cell.source):
            until_a_fault.append(complaints())

    client = NotebookClient(notebook, timeout=280, resources={"metadata": {"path": tmp_path}})
    # Allow no installed kernel, which leaves the one of the Python that runs the tests.
    client.kernel_name = "python3"
    client.km = client.create_kernel_manager()
    client.km.kernel_spec_manager.kernel_dirs = []
    client.on_cell_execute = before
    client.execute(cleanup_kc=True, env=quiet.environment(log))

    said = until_a_fault[0] if until_a_fault else complaints()
    assert not said, "\n".join(said)
    assert any("image/png" in output.get("data", {}) for output in outputs(notebook)), "there is no plot"
