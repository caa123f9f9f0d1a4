"""Credentials, from files and servers on the loopback address. No chain gets as far as a machine's metadata."""

import datetime
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import shardax as sx
from shardax.errors import CheckpointError
from shardax.io.files import credentials
from tests.no_cloud import OWN_SERVER

pytest.importorskip("obstore")

NOTHING = b"<ListBucketResult></ListBucketResult>"


class Server(BaseHTTPRequestHandler):
    """An empty bucket, and the service that exchanges Google's tokens."""

    def do_GET(self):
        self.server.seen.append(self.headers["Authorization"])
        self.answer(NOTHING)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(json.dumps({"access_token": "federated", "expires_in": 3600}).encode())

    def answer(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        server.seen, server.address = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in list(os.environ):
            if name.startswith(("AWS_", "GOOGLE_")) or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        # With the proxy, even a client that passed over its endpoint would end here.
        for name in (
            OWN_SERVER,
            "AWS_ENDPOINT_URL",
            "AWS_METADATA_ENDPOINT",
            "GOOGLE_BASE_URL",
            "HTTPS_PROXY",
        ):
            monkeypatch.setenv(name, server.address)
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, server.address.removeprefix("http://"))
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("NO_GCE_CHECK", "true")
        monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "none")  # or it would be looked up
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "absent"))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "google.json"))
        yield server
        server.shutdown()


def signature_of_a_listing(server, url):
    with pytest.raises(CheckpointError, match="does not exist"):
        sx.open(url)
    return server.seen[-1]


def log_in(folder, key):
    (folder / "config").write_text(
        f"[default]\nregion = eu-west-1\naws_access_key_id = {key}\naws_secret_access_key = secret\n"
    )


def test_the_environments_region_goes_before_the_profiles(server, tmp_path, monkeypatch):
    log_in(tmp_path, "KEY")
    assert "/eu-west-1/" in signature_of_a_listing(server, "s3://bucket/run")
    monkeypatch.setenv("AWS_REGION", "ap-south-1")
    assert "/ap-south-1/" in signature_of_a_listing(server, "s3://bucket/run")


def test_an_open_bucket_takes_new_credentials_once_it_has_held_the_old_for_their_time(
    server, tmp_path, monkeypatch
):
    from shardax.io.files.locations import destination

    # As if the minute for which the client keeps them had passed.
    monkeypatch.setattr(
        credentials, "_AWS_LIFETIME", credentials._AWS_LIFETIME - datetime.timedelta(seconds=61)
    )
    log_in(tmp_path, "OLD")
    folder = destination("s3://bucket/run")
    folder.listed()
    log_in(tmp_path, "NEW")
    time.sleep(0.2)  # the client asks at most ten times a second
    folder.refresh()
    folder.listed()
    assert [seen.partition("Credential=")[2][:3] for seen in server.seen] == ["OLD", "NEW"]


def test_an_unknown_profile_is_named(server, tmp_path, monkeypatch):
    log_in(tmp_path, "KEY")
    monkeypatch.setenv("AWS_PROFILE", "typo")
    with pytest.raises(CheckpointError, match="typo"):
        sx.open("s3://bucket/run")


def test_googles_federated_credentials_are_taken_except_by_orbax_which_says_so(server, tmp_path):
    (tmp_path / "token").write_text("of another provider")
    settings = {
        "type": "external_account",
        "audience": "//iam.example/pool",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{server.address}/token",
        "credential_source": {"file": str(tmp_path / "token")},
    }
    (tmp_path / "google.json").write_text(json.dumps(settings))
    assert signature_of_a_listing(server, "gs://bucket/run") == "Bearer federated"
    with pytest.raises(CheckpointError, match="Orbax cannot reach.*'external_account'"):
        sx.save("gs://bucket/run", {"w": 1.0})
