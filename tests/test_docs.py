"""Run the ```python blocks of the manual: a process and a namespace for each page."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import quiet

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)[^\n]*\n(.*?)^```", re.MULTILINE | re.DOTALL)

# With `-c` there is no main module for worker processes to import again, as in a notebook or a shell.
RUNNER = "import sys; exec(compile(sys.stdin.read(), sys.argv.pop(), 'exec'), {'__name__': '__main__'})"


def python_of(text):
    """The examples, each on the lines that it has in the page, so that tracebacks point there."""
    source = ""
    for block in FENCED.finditer(text):
        if block[1] == "python":
            source += "\n" * (text.count("\n", 0, block.start(2)) - source.count("\n")) + block[2]
    return source


def run_examples(page, directory):
    """The finished process, and what it and its cluster warned of."""
    source, log = python_of(page.read_text(encoding="utf-8")), directory / "warnings.log"
    result = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", RUNNER, str(page)],
        input=source,
        cwd=directory,
        env=quiet.environment(log),
        capture_output=True,
        encoding="utf-8",
        timeout=280,
    )
    return result, quiet.complaints(log, result.stderr)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if python_of(page.read_text(encoding="utf-8"))],
    ids=lambda page: page.name,
)
def test_examples_run_quietly(page, tmp_path):
    result, complaints = run_examples(page, tmp_path)
    assert result.returncode == 0, "\n".join([result.stdout, *complaints])
    if not quiet.ends_a_worker(python_of(page.read_text(encoding="utf-8"))):
        assert not complaints, "\n".join(complaints)


def test_a_warning_is_found_in_any_process_even_if_silenced(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("""```python
import logging, warnings
from distributed import Client

with Client(n_workers=1, host="127.0.0.1", dashboard_address=None, silence_logs=logging.CRITICAL) as client:
    client.run(lambda: logging.getLogger("distributed.worker").warning("from a worker"))
    client.run(lambda: logging.getLogger("dask_ccam").info("not a warning"))
    client.run_on_scheduler(lambda: logging.getLogger("dask_ccam").error("from the scheduler"))
    warnings.warn("Port 1 is already in use")
    client.run(lambda: warnings.warn("from Python"))
```""")
    complaints = run_examples(page, tmp_path)[1]
    assert re.findall(r"(?<=: )from [\w ]+", "\n".join(complaints)) == [
        "from a worker",
        "from the scheduler",
        "from Python",
    ]
    assert len(complaints) == 3


def test_a_broken_example_is_found_with_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 1\n```\n```text\nnot run\n```\n```python\nassert x == 2\n```\n")
    result, _ = run_examples(page, tmp_path)
    assert result.returncode == 1
    assert 'page.md", line 8' in result.stderr and "AssertionError" in result.stderr


def prose_of(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return FENCED.sub("", text)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)[^)]*\)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            yield link


def test_links_lead_to_a_file_and_a_heading():
    pages = [*PAGES, ROOT / "benchmarks" / "README.md", *(ROOT / "notebooks").glob("*.ipynb")]
    assert [(page.name, link) for page in pages for link in broken_links(page)] == []


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("## The `f()` call\n[a](#the-f-call) [b](page.md#other) [c](gone.md) `x[0](1)`")
    assert list(broken_links(page)) == ["page.md#other", "gone.md"]
