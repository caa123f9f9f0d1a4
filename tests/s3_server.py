"""MinIO on the loopback address with dummy credentials, behind a relay that counts, delays and breaks requests."""

import contextlib
import json
import os
import re
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
import urllib.request

import boto3
from botocore.config import Config

from tests.no_cloud import OWN_SERVER
from tests.processes import reserved_port

BUCKET, KEY, SECRET = "bucket", "dummy-key", "dummy-secret"

_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) (/\S*) HTTP/1\.1\r\n")


class Relay(socketserver.ThreadingTCPServer):
    """`fault(method, path)` gives None, a status to answer with, or "cut" to break off the response."""

    daemon_threads, request_queue_size = True, 256

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.port, self.delay, self.fault = port, 0, lambda method, path: None
        self.received, self.requests = [], []

    @property
    def bytes_served(self):
        return sum(self.received)


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        relay, self.cuts = self.server, False
        with socket.create_connection(("127.0.0.1", relay.port)) as upstream, contextlib.suppress(OSError):
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.answer, args=(upstream,), daemon=True).start()
            while data := self.request.recv(1 << 20):
                if request := _REQUEST.match(data):
                    method, path = request[1].decode(), request[2].decode()
                    relay.requests.append((method, path))
                    time.sleep(relay.delay)
                    fault = relay.fault(method, path)
                    if isinstance(fault, int):
                        head = f"HTTP/1.1 {fault} Fault\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
                        self.request.sendall(head.encode())
                        self.request.shutdown(socket.SHUT_WR)
                        while self.request.recv(1 << 20):
                            pass
                        break
                    self.cuts = fault == "cut"
                upstream.sendall(data)
            upstream.shutdown(socket.SHUT_RDWR)

    def answer(self, upstream):
        buffer, passed = memoryview(bytearray(1 << 20)), 0
        with contextlib.suppress(OSError):
            while count := upstream.recv_into(buffer, 4096 if self.cuts else 0):
                self.server.received.append(count)
                self.request.sendall(buffer[:count])
                if (passed := (passed + count) * self.cuts) > 4096:
                    break
        with contextlib.suppress(OSError):
            self.request.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def served():
    """The relay, with `environment` for clients of s3:// and gs://, and `client` for looking behind it."""
    program = os.environ.get("SHARDAX_MINIO") or shutil.which("minio")
    assert program, "These tests need MinIO. Run them with `make test-s3`."
    with reserved_port() as port, tempfile.TemporaryDirectory() as folder, Relay(port) as relay:
        settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": folder}
        settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CI_CD": "on"}
        command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", f"{folder}/data"]
        with subprocess.Popen(command, env=settings, stdout=subprocess.DEVNULL) as server:
            try:
                relay.client = _ready(f"http://127.0.0.1:{port}")
                relay.environment = _environment(f"http://127.0.0.1:{relay.server_address[1]}")
                threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
                yield relay
                relay.shutdown()
            finally:
                server.kill()


def _ready(address):
    for _ in range(600):
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{address}/minio/health/cluster"):
            break
        time.sleep(0.1)
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
    client = boto3.client("s3", endpoint_url=address, config=Config(retries={"max_attempts": 8}), **keys)
    client.create_bucket(Bucket=BUCKET)
    # Google's XML interface is near enough to S3's for its client to work here, if it need not sign.
    resources = [f"arn:aws:s3:::{BUCKET}", f"arn:aws:s3:::{BUCKET}/google/*"]
    open_to_all = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": resources}
    client.put_bucket_policy(
        Bucket=BUCKET, Policy=json.dumps({"Version": "2012-10-17", "Statement": [open_to_all]})
    )
    return client


def _environment(address):
    account = {
        "gcs_base_url": address,
        "disable_oauth": True,
        "client_email": "",
        "private_key": "",
        "private_key_id": "",
    }
    return {
        OWN_SERVER: address,
        "AWS_ENDPOINT_URL": address,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account),
        "GOOGLE_SKIP_SIGNATURE": "true",
    }
