"""The rules of the source that import-linter cannot check."""

import ast
import importlib
import inspect
import re
from collections import defaultdict
from pathlib import Path

import pytest

import dask_ccam
from dask_ccam._compat.names import entries, exists

PACKAGE = Path(dask_ccam.__file__).parent
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in sorted(PACKAGE.rglob("*.py"))
}
NODES = [(path, node) for path, text in SOURCES.items() for node in ast.walk(ast.parse(text))]
CLASSES = [(path, node) for path, node in NODES if isinstance(node, ast.ClassDef)]
LISTED = sorted({entry.partition("(")[0] for entry in entries()})

CORE = ("_scheduler/", "_worker/", "_effects/")
# Documented by the standard library, in spite of the underscore.
NOT_DASKS = {
    "_asdict",
    "_current_frames",
    "_exit",
    "_fields",
    "_getframe",
    "_get_running_loop",
    "_make",
    "_replace",
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def on_self(node):
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def defined_names():
    """Of the package's own functions, classes, variables and attributes."""
    names = set()
    for _, node in NODES:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and on_self(node):
            names.add(node.attr)
    return names


def borrowed_names():
    """Each private name that is imported from Dask, or read off an object that is not the package's."""
    ours = defined_names() | NOT_DASKS
    for path, node in NODES:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                if parts[0] in ("dask", "distributed"):
                    yield from ((path, part) for part in parts if is_private(part))
        elif isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in ours:
            yield path, node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
            name = getattr(node.args[1], "value", None)
            if isinstance(name, str) and is_private(name) and name not in ours:
                yield path, name


def test_no_class_name_is_used_twice():
    homes = defaultdict(list)
    for path, node in CLASSES:
        homes[node.name].append(path)
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_every_class_says_what_it_is_for():
    assert [f"{path}: {node.name}" for path, node in CLASSES if not ast.get_docstring(node)] == []


def test_the_core_knows_no_feature():
    feature = re.compile(r"product(?!ion)|panel|resident|(?<!i)matmul", re.IGNORECASE)
    core = {path: text for path, text in SOURCES.items() if path.startswith(CORE)}
    assert core
    assert {path: words for path, text in core.items() if (words := feature.findall(text))} == {}


def test_dasks_private_names_are_used_only_in_compat():
    assert sorted({use for use in borrowed_names() if not use[0].startswith("_compat/")}) == []


def test_compat_lists_the_private_names_that_it_uses():
    listed = {part for name in LISTED for part in re.split("[.:]", name)}
    used = {use for use in borrowed_names() if use[0].startswith("_compat/")}
    assert used
    assert sorted(use for use in used if use[1] not in listed) == []


def is_set_on_instances(name):
    module, _, path = name.partition(":")
    owner, _, attribute = path.partition(".")
    bases = getattr(importlib.import_module(module), owner).__mro__[:-1]
    return any(re.search(rf"self\.{attribute}(: .*)? = ", inspect.getsource(base)) for base in bases)


@pytest.mark.parametrize("name", LISTED)
def test_the_installed_dask_has(name):
    assert exists(name) or is_set_on_instances(name)


@pytest.mark.parametrize("name", ["dask.absent:", "dask.array:absent", "distributed:Scheduler._absent"])
def test_a_missing_name_is_noticed(name):
    assert not exists(name)
