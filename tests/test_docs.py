"""Run the ```python blocks of the manual: a process and a namespace for each page."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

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
    source = python_of(page.read_text(encoding="utf-8"))
    command = [sys.executable, "-X", "utf8", "-c", RUNNER, str(page)]
    return subprocess.run(
        command, input=source, cwd=directory, capture_output=True, encoding="utf-8", timeout=280
    )


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if python_of(page.read_text(encoding="utf-8"))],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path):
    result = run_examples(page, tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_broken_example_is_found_with_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 1\n```\n```text\nnot run\n```\n```python\nassert x == 2\n```\n")
    result = run_examples(page, tmp_path)
    assert result.returncode == 1
    assert 'page.md", line 8' in result.stderr and "AssertionError" in result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text(encoding="utf-8")))
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
