"""Training steps, lowered as an H100 or a TPU would get them. `fit` compiles attention's blockwise form instead."""

import itertools
import math
import re
import sys

import jax
import jax.numpy as jnp
import pytest

import shardax as sx
from shardax.kernels.attention.backends import attend
from shardax.kernels.kept import ATTENTION
from shardax.kernels.problems import Device, device_of
from shardax.kernels.trust.first_use import first_use_obstacle
from shardax.parallel.recompute import POLICIES
from tests.meshes import mesh_of

DEVICES = {"cuda": Device("gpu", 90, 132, "H100", index=0), "tpu": Device("tpu")}
SIZES = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
LLAMA = SIZES | {"model_type": "llama"}
GPT_OSS = SIZES | {
    "model_type": "gpt_oss",
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 128,
}
BY_EXPERT = {"*.experts.*": sx.Flat("fsdp", within=sx.Axes(experts="ep")), "*": sx.Flat(("fsdp", "ep"))}
JOBS = {
    "data parallel": (LLAMA, {"fsdp": 2}, jax.P()),
    "named shardings": (LLAMA, {"fsdp": 2, "tp": 2}, sx.Axes(embed="fsdp", heads="tp", mlp="tp")),
    "fsdp with tp": (LLAMA, {"fsdp": 2, "tp": 2}, sx.Flat("fsdp", within=sx.Axes(heads="tp", mlp="tp"))),
    "experts, sinks and windows": (GPT_OSS, {"fsdp": 2, "ep": 2}, BY_EXPERT),
}
RECOMPUTE = ("selective", "none", "full", "offload", "attention")
ROWS, TIME = 4, 1280


@pytest.fixture
def pretend(monkeypatch):
    """Has every module choose for a device on which all kernels have passed their checks."""

    def on(platform):
        for name, module in list(sys.modules.items()):
            if name.startswith("shardax.") and vars(module).get("device_of") is device_of:
                monkeypatch.setattr(module, "device_of", lambda *_: DEVICES[platform])
            if name.startswith("shardax.") and vars(module).get("first_use_obstacle") is first_use_obstacle:
                monkeypatch.setattr(module, "first_use_obstacle", lambda *_: None)

    yield on
    jax.clear_caches()


def lowered(function, platform, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def calls(text, pattern):
    """How many custom calls that match `pattern` the program makes, counting the body of a loop once."""
    bodies = dict(re.findall(r"func\.func \w+ @([\w.]+)(.*?)(?=\n  func\.func |\Z)", text, re.DOTALL))

    def within(name):
        own = sum(
            "custom_call" in line and bool(re.search(pattern, line)) for line in bodies[name].splitlines()
        )
        return own + sum(map(within, re.findall(r"(?<!custom_)call @([\w.]+)", bodies[name])))

    return within("main")


def passes(text, platform):
    """The attention kernels that run forwards, and those that run backwards."""
    if platform == "tpu":
        return calls(text, "splash_mha_fwd"), calls(text, "splash_mha_dq")
    return calls(text, r"cudnn\$fmha\w*Softmax\W"), calls(text, r"cudnn\$fmha\w*Backward")


def every_step():
    """CI takes eight, in which each job and each recomputation meets both platforms and both kinds of mesh."""
    choices = map(enumerate, (DEVICES, JOBS, RECOMPUTE, (True, False)))
    for (p, platform), (j, job), (r, recompute), (e, explicit) in itertools.product(*choices):
        in_ci = r == (j + 2 * p) % 4 and e == (j + p) % 2
        marks = [pytest.mark.slow] if in_ci else [pytest.mark.slow, pytest.mark.extended]
        yield pytest.param(platform, job, recompute, explicit, marks=marks)


@pytest.mark.parametrize(("platform", "job", "recompute", "explicit"), list(every_step()))
def test_a_step_takes_the_flash_kernel_and_runs_it_again_only_if_it_keeps_nothing(
    pretend, platform, job, recompute, explicit
):
    config, axes, layouts = JOBS[job]
    mesh = mesh_of(explicit, **axes)
    model = sx.models.abstract(config, dtype=jnp.bfloat16)
    model.recompute = recompute
    model = sx.shard(model, layouts, mesh=mesh)
    rows = jax.NamedSharding(mesh, jax.P(tuple(name for name in axes if name != "tp")))
    tokens = jax.ShapeDtypeStruct((ROWS, TIME), jnp.int32, sharding=rows)
    step = sx.value_and_grad(
        lambda model, tokens: -model.log_probs(tokens, tokens, segment_ids=tokens).mean()
    )
    pretend(platform)
    with jax.set_mesh(mesh):
        text = lowered(step, platform, model, tokens)
    forwards, backwards = passes(text, platform)
    assert backwards > 0 and forwards == backwards * (2 if recompute in ("full", "offload") else 1)
    if config is GPT_OSS and platform == "cuda" and jax.__version_info__ >= (0, 11, 2):
        assert calls(text, "mosaic_gpu") > 0


def heads(time, *leading):
    return jax.ShapeDtypeStruct((*leading, 1, time, 2, 64), jnp.bfloat16), jax.ShapeDtypeStruct(
        (*leading, 1, time), jnp.int32
    )


@pytest.mark.parametrize("platform", ["cuda", pytest.param("tpu", marks=pytest.mark.slow)])
def test_a_policy_that_keeps_only_attentions_results_runs_it_once_even_under_vmap(pretend, platform):
    pretend(platform)
    policy = jax.checkpoint_policies.save_only_these_names(ATTENTION)
    layer = jax.checkpoint(lambda x, segments: jnp.sin(attend(x, x, 2 * x, segments)).sum(), policy=policy)
    text = lowered(jax.vmap(jax.value_and_grad(layer)), platform, *heads(128, 3))
    assert passes(text, platform) == (1, 1)


@pytest.mark.slow
def test_under_cudnn_nothing_of_packed_rows_grows_faster_than_their_length(pretend):
    pretend("cuda")

    def kept_and_largest(time):
        def pull_back(x, segments):
            return jax.vjp(jax.checkpoint(lambda x: attend(x, x, x, segments), policy=POLICIES["none"]), x)[1]

        kept = sum(
            array.size * array.dtype.itemsize
            for array in jax.tree.leaves(jax.eval_shape(pull_back, *heads(time)))
        )
        text = lowered(lambda x, segments: pull_back(x, segments)(x), "cuda", *heads(time))
        sizes = (
            math.prod(map(int, shape.split("x")[:-1]))
            for shape in set(re.findall(r"tensor<((?:\d+x)+)", text))
        )
        return kept, max(sizes)

    short, long = kept_and_largest(4096), kept_and_largest(32768)
    assert long[0] <= 8 * short[0] and long[1] <= 8 * short[1]
