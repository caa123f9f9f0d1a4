"""The search for the fastest job, with a stand-in for the compiler, and the settings that a report prints."""

import dataclasses
import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import ConfigError, LayoutError
from shardax.sizing import decoder_fit, fastest
from shardax.sizing.jobs import Job
from shardax.sizing.meshes import Parallelism, parallelisms
from shardax.sizing.settings import settings_of
from tests.sizing.reports import report_with

ROOT = Path(__file__).parents[2]
TINY = json.loads((ROOT / "configs/tiny-llama.json").read_text())
LLAMA_8B = runpy.run_path(str(ROOT / "benchmarks/full_size.py"))["LLAMA_8B"]
JOB = Job(gpus="8xH100", tokens=8192, rows=2)
SECONDS = {"offload": 2.3, "full": 2.1, "attention": 2.0, "projections": 1.9, "selective": 1.7, "none": 1.75}
KEPT_GIB = {"offload": 6, "full": 10, "attention": 14, "projections": 28, "selective": 70, "none": 120}


@pytest.fixture(scope="module")
def model():
    return sx.models.abstract(LLAMA_8B)


def compiled(job, uncounted_loops=0):
    """Keeping more is faster, and "selective" fits only in microbatches."""
    seconds = SECONDS[job.recompute] + 0.02 * job.microbatches + 0.1 * (not job.overlap)
    seconds += 0.1 * (len(job.mesh_axes) > 1)
    temporaries = (KEPT_GIB[job.recompute] << 30) // job.microbatches
    report = report_with(job.gpus, seconds, state_bytes=15 << 30, temporary_bytes=temporaries)
    time = dataclasses.replace(report.time, tokens=16 * job.tokens, uncounted_loops=uncounted_loops)
    return dataclasses.replace(report, time=time, settings=fastest._described(job))


def searched(model, compile_job=compiled, job=JOB, time_limit=600):
    return fastest.fastest_job(job, model, compile_job, time_limit, lambda attempt: None)


def test_the_fastest_job_that_fits_is_found_in_a_few_compiles(model):
    report = searched(model)
    assert report.settings == "fsdp=8, recompute selective, 2 microbatches, overlap"
    assert [attempt.fits for attempt in report.attempts[:3]] == [True, False, True]
    assert len(report.attempts) <= 8 and "does not fit" in str(report)


def test_every_job_of_the_search_trains_on_the_same_batch(model):
    jobs = [each.job for each in fastest._candidates(JOB, model, compiled(JOB))]
    assert {axis for job in jobs for axis in job.mesh_axes} == {"fsdp", "seq", "tp"}
    assert {job.rows * job.mesh_axes["fsdp"] for job in jobs} == {16}


def test_a_mesh_that_was_given_stays(model):
    job = dataclasses.replace(JOB, mesh={"data": 8})
    assert {tuple(each.job.mesh) for each in fastest._candidates(job, model, compiled(job))} == {("data",)}


def test_no_compile_starts_that_would_pass_the_time_limit(model, monkeypatch):
    clock = SimpleNamespace(now=0)

    def in_a_minute(job):
        clock.now += 60
        return compiled(job)

    monkeypatch.setattr(fastest, "time", SimpleNamespace(monotonic=lambda: clock.now))
    report = searched(model, in_a_minute, time_limit=179)
    assert clock.now == 120 and report.settings == "fsdp=8, recompute full"
    assert f"The time limit left {report.untried} more" in str(report)


def test_a_job_whose_loops_have_lost_their_length_does_not_win(model):
    report = searched(model, lambda job: compiled(job, uncounted_loops=int(job.overlap)))
    assert report.settings == "fsdp=8, recompute selective, 2 microbatches"


def test_a_mesh_that_cannot_be_built_is_tried_once(model):
    def refusing(job):
        if "seq" in job.mesh_axes:
            raise LayoutError("It does not divide.")
        return compiled(job)

    assert sum("It does not divide." in str(each) for each in searched(model, refusing).attempts) == 1


def test_experts_and_replicas_are_among_the_meshes_where_they_apply():
    config = TINY | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
    meshes = [split.mesh for split in parallelisms(16, sx.models.abstract(config).architecture, 4096)]
    assert meshes == [{"fsdp": 16}, {"fsdp": 8, "ep": 2}, {"fsdp": 4, "ep": 4}, {"replica": 2, "fsdp": 8}]
    assert Parallelism(replica=2, fsdp=2, tp=2).group("replica", "tp") == (0, 1, 4, 5)


@pytest.mark.parametrize(("tokens", "spec"), [(64, P("fsdp", "seq")), (63, P("fsdp"))])
def test_the_gpus_that_split_a_row_share_it(tokens, spec):
    job = Job(gpus="8xL4", tokens=tokens, rows=3, split_rows=4)
    mesh = AbstractMesh((2, 4), tuple(job.mesh_axes))
    ids = job.abstract_batch(job.abstract_state(TINY, mesh)["model"], mesh)["tokens"]
    assert (ids.shape, ids.sharding.spec, job.batch_spec(ids)) == ((6, tokens), spec, P("fsdp", "seq"))


def test_a_mesh_that_only_splits_rows_gets_an_axis_for_them():
    assert Job(gpus="8xH100", tokens=16, mesh={"seq": 8}).mesh_axes == {"fsdp": 1, "seq": 8}


def test_a_missing_config_is_not_taken_for_a_hub_name(tmp_path):
    with pytest.raises(sx.errors.CheckpointError, match="There is no file .*config.json"):
        sx.sizing.fit(tmp_path / "config.json", "8xH100", tokens=16)


def test_a_mesh_on_which_the_batch_passes_the_limit_is_left_out(model):
    job = Job(gpus="8xH100", tokens=8192, rows=512, microbatches=256)
    others = [other for _, other in fastest._on_each_mesh(job, Parallelism(fsdp=8), model)]
    assert {other.tp for other in others} == {1, 2, 4}


def test_a_job_that_keeps_too_much_is_first_offered_the_next_grade_that_may_fit(model):
    job = dataclasses.replace(JOB, recompute="none")
    assert fastest.grade_that_may_fit(job, model, compiled(job)) == "projections"


def test_long_rows_are_split_before_anything_is_offloaded():
    long = Job(gpus="8xH100", tokens=1 << 18, microbatches=1)
    assert next(decoder_fit._leaner(long, LLAMA_8B, "full")) == {
        "split_rows": 8,
        "rows": 8,
        "microbatches": 8,
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_rows": 3}, "must divide the 8 GPUs"),
        ({"split_rows": 2, "mesh": {"fsdp": 8}}, "needs an axis 'seq'"),
        ({"gpus": "8xA100", "fp8": True}, "no FP8"),
        ({"fastest": True, "time_limit": float("nan")}, "time_limit"),
        ({"dtype": "float16"}, "adamw cannot train float16"),
    ],
)
def test_bad_settings_are_refused_before_anything_compiles(options, message):
    with pytest.raises(ConfigError, match=message):
        sx.sizing.fit(**{"source": TINY, "gpus": "8xH100", "tokens": 16} | options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "options"),
    [
        (Parallelism(fsdp=4, seq=2), {"fp8": True, "microbatches": 2, "recompute": "projections"}),
        pytest.param(
            Parallelism(fsdp=4, tp=2), {"lora": 2, "offload": "optimizer"}, marks=pytest.mark.extended
        ),
        pytest.param(
            Parallelism(fsdp=8), {"lora": 2, "quantize": sx.Affine(4, 32)}, marks=pytest.mark.extended
        ),
    ],
)
def test_the_printed_settings_make_the_step_that_was_compiled(split, options):
    config = TINY | {"num_hidden_layers": 1}
    job = Job(gpus="8xH100", tokens=8, rows=2, mesh=split.mesh, layouts=split.layouts, **options)
    mesh = AbstractMesh(tuple(split.mesh.values()), tuple(split.mesh))
    state = job.abstract_state(config, mesh)
    batch = job.abstract_batch(state["model"], mesh)

    names = {"jax": jax, "jnp": jnp, "np": np, "nnx": nnx, "sx": sx, "tx": optax.adamw(1e-4)}
    names["model"] = sx.models.create(config, dtype=jnp.float32 if job.lora else jnp.bfloat16)
    names["loss_fn"] = lambda model, batch: -model.log_probs(**batch).mean()
    exec(settings_of(job, batch["tokens"]), names)

    def operations(step):
        with jax.set_mesh(names["mesh"]):
            arrays = jax.tree.map(lambda ids: np.zeros(ids.shape, ids.dtype), batch)
            text = step.lower(names["model"], names["optimizer"], arrays).as_text()
        return [word for word in text.split() if word.startswith(("stablehlo.", "tensor<"))]

    def shards(tree):
        return [leaf.sharding.shard_shape(leaf.shape) for leaf in jax.tree.leaves(tree)]

    assert shards([names["model"], names["optimizer"]]) == shards([state["model"], state["optimizer"]])
    pasted = operations(names["step"])
    assert pasted == operations(job.step(batch["tokens"]))
    assert any("f8E4M3" in word for word in pasted) == job.fp8
