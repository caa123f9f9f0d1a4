"""The Hub client against a stand-in server on the loopback address."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jax
import numpy as np
import pytest
from huggingface_hub import constants
from jax.sharding import AbstractMesh
from safetensors.numpy import save

import shardax as sx
from shardax.errors import CheckpointError, UnreachableError
from tests.files import numbered
from tests.io.test_schemes import assert_decodes_to, case

W = numbered(256, 256)
COMMITS = {"main": "a" * 40, "old": "b" * 40}


def files_at(commit):
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    return {
        "config.json": b'{"n": 1}',
        "model.safetensors.index.json": json.dumps(index).encode(),
        "one.safetensors": save({"a": W if commit == COMMITS["main"] else -W}),
        "two.safetensors": save({"b": W + 1}),
        "consolidated.safetensors": save({"a": W + 2}),
    }


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        steps = self.path.split("?")[0].strip("/").split("/")
        self.asked = (self.command, steps[-1], self.headers.get("Range"))
        self.server.requests.append(self.asked)
        if fault := self.server.fault(self):
            return self.answer(fault[0], b"", fault[1])
        if self.server.down or "org/model" not in self.path:
            return self.answer(
                400 if self.server.down else 404,
                b"",
                {} if self.server.down else {"X-Error-Code": "RepoNotFound"},
            )
        if steps[0] == "api":
            commit = COMMITS[steps[5] if len(steps) > 5 else "main"]
            siblings = [
                {"rfilename": name, "size": len(body)} for name, body in self.server.files(commit).items()
            ]
            info = {"id": "org/model", "sha": commit, "siblings": siblings, "gated": self.server.gated}
            return self.answer(200, json.dumps(info).encode(), {})
        commit, name = COMMITS.get(steps[3], steps[3]), "/".join(steps[4:])
        body = self.server.files(commit)[name]
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}
        if self.server.ranges and (wanted := self.headers.get("Range")):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            return self.answer(206, body[first : last + 1], headers)
        if self.command == "GET" and name.endswith(".safetensors"):
            self.server.downloads.add(name)
        return self.answer(200, body, headers)

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.ranges, server.down, server.downloads = True, False, set()
        server.files = files_at
        server.gated, server.requests, server.fault = False, [], lambda request: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()


def test_planning_downloads_no_weights_and_loading_only_the_files_that_it_needs(hub):
    like = {"a": jax.ShapeDtypeStruct(W.shape, W.dtype)}
    plan = sx.plan(like, "org/model", ignore="b", mesh=AbstractMesh((4,), ("x",)), layouts=sx.Flat("x"))
    assert plan.device_bytes == (W.nbytes // 4,) * 4 and plan.checkpoint.config == {"n": 1}
    assert hub.downloads == set()
    np.testing.assert_array_equal(plan.checkpoint["a"].load(), W)
    assert hub.downloads == {"one.safetensors"}


def test_a_revision_picks_its_own_weights(hub):
    np.testing.assert_array_equal(sx.open("org/model", revision="old")["a"].load(), -W)


def test_a_server_without_ranges_still_gives_the_right_values(hub):
    hub.ranges = False
    np.testing.assert_array_equal(sx.open("org/model")["b"].load(), W + 1)


def test_the_cache_serves_when_the_hub_does_not(hub):
    hub.down = True
    with pytest.raises(UnreachableError, match="not in the cache"):
        sx.open("org/model")
    hub.down = False
    for view in sx.open("org/model").values():
        view.load()
    hub.down = True
    np.testing.assert_array_equal(sx.open("org/model")["b"].load(), W + 1)


def test_an_unknown_name_is_told_from_an_outage(hub):
    with pytest.raises(CheckpointError, match="no such model") as raised:
        sx.open("org/typo")
    assert not isinstance(raised.value, UnreachableError)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("stream", [False, True])
def test_every_request_is_repeated_after_a_busy_answer(hub, status, stream, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)

    def busy_at_first(request):
        # huggingface_hub repeats a whole download only after a 429.
        is_download = request.command == "GET" and "/resolve/" in request.path and not request.asked[2]
        if hub.requests.count(request.asked) == 1 and not (is_download and status != 429):
            return status, {"Retry-After": "0"}
        return None

    hub.fault = busy_at_first
    np.testing.assert_array_equal(sx.open("org/model", stream=stream)["a"].load(), W)
    hub.fault = lambda _: (status, {})
    with pytest.raises(UnreachableError, match=str(status)):
        sx.open("org/model", revision="old")


@pytest.mark.parametrize("gated", [False, "manual"])
def test_the_cache_serves_without_a_token(hub, gated):
    def unauthorised(request):
        if not gated:
            return 401, {"X-Error-Code": "RepoNotFound"}
        is_listing = "/api/" in request.path and "auth-check" not in request.path
        return None if is_listing else (401, {"X-Error-Code": "GatedRepo"})

    hub.gated, hub.fault = gated, unauthorised
    with pytest.raises(CheckpointError, match="hf auth login"):
        sx.open("org/model")
    hub.fault = lambda request: None
    sx.open("org/model")["a"].load()
    hub.fault = unauthorised
    with pytest.raises(CheckpointError, match=r"missing: \['two.safetensors'\]"):
        sx.open("org/model")
    hub.fault = lambda request: None
    sx.open("org/model")["b"].load()
    hub.fault = unauthorised
    np.testing.assert_array_equal(sx.open("org/model")["b"].load(), W + 1)


@pytest.mark.parametrize("stream", [False, True])
def test_the_plan_says_what_a_host_fetches_whether_it_streams_or_downloads(hub, stream):
    like = {"a": jax.ShapeDtypeStruct(W.shape, W.dtype)}
    source, mesh = sx.open("org/model", stream=stream), AbstractMesh((4,), ("x",))
    plan = sx.plan(like, source, ignore="b", mesh=mesh, layouts=sx.Flat("x"))
    host = plan.hosts(devices_per_host=1)[2]
    hub.requests.clear()
    np.testing.assert_array_equal(plan.local(2).load()["a"], W[128:192].ravel())
    ranges = [wanted.removeprefix("bytes=").split("-") for _, _, wanted in hub.requests if wanted]
    downloaded = sum(len(files_at(COMMITS["main"])[name]) for name in hub.downloads)
    assert host.fetched == downloaded + sum(int(last) + 1 - int(first) for first, last in ranges)
    assert (host.needed, host.fetched == host.needed) == (W.nbytes // 4, stream)


@pytest.mark.parametrize("stream", [False, True])
def test_a_subfolder_a_variant_and_a_file_can_be_named(hub, stream):
    fixtures = Path(__file__).parents[1] / "fixtures"
    files = {
        "unet/config.json": b'{"n": 2}',
        "unet/diffusion_pytorch_model.safetensors": save({"a": W}),
        "unet/diffusion_pytorch_model.fp16.safetensors": save({"a": W + 1}),
        "gguf/tiny-Q8_0.gguf": (fixtures / "gguf/llama.gguf").read_bytes(),
        "gguf/tiny-F16.gguf": (fixtures / "gguf/qwen3.gguf").read_bytes(),
        "run/last.ckpt": (fixtures / "containers/nested.ckpt").read_bytes(),
    }
    hub.files = lambda commit: files
    with pytest.raises(CheckpointError, match=r"its folders \['gguf', 'run', 'unet'\]"):
        sx.open("org/model")
    with pytest.raises(CheckpointError, match="no 'unit'.*'unet'"):
        sx.open("org/model/unit")
    unet = sx.open("org/model/unet", variant="fp16", stream=stream)
    np.testing.assert_array_equal(unet["a"].load(), W + 1)
    assert unet.config == {"n": 2}
    assert (
        sx.open("org/model/gguf", variant="q8_0", stream=stream)["token_embd.weight"].load().format.bits == 8
    )
    np.testing.assert_array_equal(
        sx.open("org/model/run/last.ckpt", stream=stream)["state_dict.strided"].load(),
        sx.open(fixtures / "containers/nested.ckpt.expected")["state_dict.strided"].load(),
    )


def test_opening_bitsandbytes_takes_a_few_requests_and_loading_checks_what_it_skipped(hub):
    tensors, settings, weight = case("nf4_nested")
    experts = {key.replace("proj", f"e.{e}"): value for key, value in tensors.items() for e in range(100)}
    state = "e.99.weight.quant_state.bitsandbytes__nf4"
    experts[state] = np.frombuffer(experts[state].tobytes().replace(b"[90, 192]", b"[270, 64]"), np.uint8)
    files = {
        "config.json": json.dumps({"quantization_config": settings}).encode(),
        "model.safetensors": save(experts),
    }
    hub.files = lambda commit: files
    checkpoint = sx.open("org/model")
    assert len(checkpoint) == 100 and len(hub.requests) < 10
    assert_decodes_to(checkpoint["e.50.weight"].load(), weight)
    with pytest.raises(sx.errors.FormatError, match="e.99.*Download the checkpoint"):
        checkpoint["e.99.weight"].load()
