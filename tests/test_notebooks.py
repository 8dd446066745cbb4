"""Execute the notebooks."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_notebook_runs_and_plots(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    assert not outputs(notebook), "notebooks are stored without outputs"

    client = NotebookClient(notebook, timeout=280, resources={"metadata": {"path": tmp_path}})
    # Allow no installed kernel, which leaves the one of the Python that runs the tests.
    client.kernel_name = "python3"
    client.km = client.create_kernel_manager()
    client.km.kernel_spec_manager.kernel_dirs = []
    client.execute(cleanup_kc=True)

    assert any("image/png" in output.get("data", {}) for output in outputs(notebook)), "there is no plot"
