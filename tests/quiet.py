"""What an example logs at warning level or above, in any of its processes."""

import os
import re

SEPARATOR = "\x1e"  # between records, which may have many lines

# Plain Dask says these too, depending on the machine and on how its own shutdown goes.
EXCUSED = re.compile(
    r"Port \d+ is already in use"
    r"|full garbage collections took"
    r"|Failed to communicate with scheduler during heartbeat"
    r"|Worker process still alive after"
    r"|Async instruction for <Task cancelled"
)
PYTHON_WARNING = re.compile(r"^(?=\S.*:\d+: \w*Warning: )", re.MULTILINE)


def environment(log):
    """In it, the client, the scheduler and every worker write to the file `log`, silenced or not."""
    log.touch()
    handler = {
        "class": "logging.FileHandler",
        "filename": str(log),
        "encoding": "utf-8",
        "formatter": "plain",
    }
    levels = {"bokeh": "ERROR", "tornado": "CRITICAL", "tornado.application": "ERROR"}  # Dask's own
    config = {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"plain": {"format": f"{SEPARATOR}%(levelname)s %(name)s: %(message)s"}},
        "handlers": {"file": handler},
        "loggers": {name: {"level": level} for name, level in levels.items()},
        "root": {"level": "WARNING", "handlers": ["file"]},
    }
    # A Jupyter kernel that sees pytest does not pass on what its subprocesses print.
    inherited = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    return inherited | {"DASK_DISTRIBUTED__LOGGING": repr(config)}


def complaints(log, stderr):
    said = log.read_text(encoding="utf-8").split(SEPARATOR) + PYTHON_WARNING.split(stderr)
    return [text.strip() for text in said if text.strip() and not EXCUSED.search(text)]


def ends_a_worker(source):
    """Dask is right to warn of that. Under `protect()` a frozen worker that writes may be fenced."""
    writes = re.search(r"\.to_(zarr|parquet|npy_stack)", source)
    return "testing.kill" in source or bool(writes and "testing.freeze" in source and "protect(" in source)
