"""nginx in front of a dashboard, as docs/deploying.md sets it up."""

import re
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from cluster_tools import wait_until

MANUAL = Path(__file__).parents[2] / "docs" / "deploying.md"


@contextmanager
def nginx(folder, prefix, port):
    """Yields the proxy's URL."""
    if not (program := shutil.which("nginx")):
        pytest.skip("there is no nginx on PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        own = free.getsockname()[1]
    location = re.search(r"```nginx\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)[1]
    assert prefix in location
    buffers = "".join(
        f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    server = f"server {{ listen 127.0.0.1:{own}; {location.replace('8787', str(port))} }}"
    alone = "daemon off; master_process off;"
    http = f"http {{ access_log off; {buffers} {server} }}"
    (config := folder / "conf").write_text(f"{alone} pid {folder}/pid; events {{}} {http}")
    process = subprocess.Popen([program, "-e", "stderr", "-c", config])
    try:
        wait_until((folder / "pid").exists)
        yield f"http://127.0.0.1:{own}"
    finally:
        process.terminate()
        process.wait()
