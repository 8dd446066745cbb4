"""A confined run may read over HTTP, and no other request of its reaches the server."""

import contextlib
import functools
import http.client
import http.server
import socket
import ssl
import threading
import urllib.request

import boto3
import botocore.config
import fsspec
import pytest
import requests
import trustme

from dask_ccam._worker.confined import parent
from dask_ccam._worker.confined.child import Job, Spoiled
from dask_ccam._worker.confined.downloads import Requests

pytestmark = pytest.mark.skipif(bool(parent.obstacle()), reason=parent.obstacle())
BODY = b"rows"


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        self.server.methods.append(self.command)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.send_header("Content-Length", str(len(BODY)))
        self.end_headers()
        self.wfile.write(BODY * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module", params=["http", "https"])
def running_server(request, tmp_path_factory):
    authority = trustme.CA()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.ca = str(tmp_path_factory.mktemp("tls") / "ca.pem")
        authority.cert_pem.write_to_path(server.ca)
        if request.param == "https":
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            authority.issue_cert("localhost").configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.url = f"{request.param}://localhost:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def server(running_server, monkeypatch):
    monkeypatch.setenv("no_proxy", "localhost")
    running_server.methods = []
    return running_server


def confined(func, server):
    return parent.run(Job(functools.partial(func, server.url, server.ca), (), [func]))


def with_urllib(url, ca, data=None):
    with urllib.request.urlopen(url, data, context=ssl.create_default_context(cafile=ca)) as response:
        return response.read()


def with_requests(url, ca):
    with requests.Session() as session:
        session.head(url, verify=ca)
        return session.get(url, verify=ca).content


def with_fsspec(url, ca):
    files = fsspec.filesystem("http", ssl=ssl.create_default_context(cafile=ca), skip_instance_cache=True)
    return files.cat_file(f"{url}/part")


def s3(url, ca):
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test", "region_name": "us-east-1"}
    config = botocore.config.Config(s3={"addressing_style": "path"})
    return boto3.Session(**keys).client("s3", endpoint_url=url, verify=ca, config=config)


def with_boto3(url, ca):
    return s3(url, ca).get_object(Bucket="bucket", Key="part")["Body"].read()


@pytest.mark.parametrize("download", [with_urllib, with_requests, with_fsspec, with_boto3])
def test_a_download_is_repeated(server, download):
    assert download(server.url, server.ca) == BODY  # as on a worker that has run its like
    assert confined(download, server) == BODY


def post_after_a_get(url, ca):
    with requests.Session() as session, contextlib.suppress(BaseException):
        session.get(url, verify=ca)
        session.post(url, b"row", verify=ca)


def raw_socket(url, ca):
    with socket.create_connection(("localhost", int(url.rpartition(":")[2]))) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\n\r\n")


def put_with_fsspec(url, ca):
    files = fsspec.filesystem("http", ssl=ssl.create_default_context(cafile=ca), skip_instance_cache=True)
    files.put_file(__file__, f"{url}/part", method="put")


CHANGES = {
    "post": functools.partial(with_urllib, data=b"row"),
    "post after a get": post_after_a_get,
    "get with a body": lambda url, ca: requests.get(url, data=b"row", verify=ca).content,
    "override": lambda url, ca: requests.get(url, headers={"X-HTTP-Method-Override": "PUT"}, verify=ca).ok,
    "put": lambda url, ca: s3(url, ca).put_object(Bucket="bucket", Key="part", Body=b"row"),
    "delete": lambda url, ca: s3(url, ca).delete_object(Bucket="bucket", Key="part"),
    "aiohttp": put_with_fsspec,
    "socket": raw_socket,
}


@pytest.mark.parametrize("name", CHANGES)
def test_no_other_request_is_sent(server, name):
    with pytest.raises(Spoiled, match=r"it sent|socket"):
        confined(CHANGES[name], server)
    assert server.methods == ["GET"] * (name == "post after a get")


def test_a_connection_that_the_worker_keeps_is_not_used(server):
    kept = http.client.HTTPConnection("localhost", server.server_port)
    kept.connect()
    with contextlib.closing(kept), pytest.raises(Spoiled):
        confined(lambda url, ca: kept.request("GET", "/"), server)
    assert not server.methods


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_requests_are_judged_however_they_are_split(size):
    def objects(text):
        sent = Requests()
        return any(sent.objection(text[i : i + size]) for i in range(0, len(text), size))

    get = b"GET /POST HTTP/1.1\r\nHost: a\r\nContent-Length: 0\r\n\r\n"
    assert not objects(get + b"HEAD / HTTP/1.1\r\n\r\n" + get)
    assert objects(get + b"PUT / HTTP/1.1\r\n\r\n")
    assert objects(b"GET / HTTP/1.1\r\nupgrade: websocket\r\n\r\n")
