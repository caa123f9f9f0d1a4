"""The estimate of a step's time, on programs that are small enough to price by hand."""

import os

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import shardax as sx
from shardax.sizing import prices, trial
from shardax.sizing.collectives import collective_of
from shardax.sizing.gpus import parse_gpus
from shardax.sizing.hlo import parse_module
from shardax.sizing.model_flops import flops_per_token
from shardax.sizing.timeline import time_of
from shardax.sizing.xla_log import without_memory_complaints

H100 = parse_gpus("H100")[1]
MATMUL = "%product = bf16[8192,8192]{1,0} dot(%x, %x), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
MATMUL_SECONDS = 2 * 8192**3 / (0.67 * 989e12)
X_BYTES = 2 * 8192**2
MEMORY_SPEED = 0.83 * 3352e9


def module_of(*lines, before=""):
    body = "\n  ".join(["%x = bf16[8192,8192]{1,0} parameter(0)", *lines])
    return parse_module(f"HloModule m\n\n{before}\nENTRY %main (x: bf16[]) -> bf16[] {{\n  {body}\n}}\n")


def priced(*lines, devices=8, before=""):
    return time_of(module_of(*lines, before=before), devices, H100)


def gather(groups):
    start = f"%start = (bf16[8192,8192], bf16[65536,8192]) all-gather-start(%x), replica_groups={groups}"
    return start, "%done = bf16[65536,8192]{1,0} all-gather-done(%start)"


def test_products_in_loops_count_as_often_as_they_run():
    def repeated(x, kernel):
        return jax.lax.fori_loop(0, 5, lambda _, x: jnp.tanh(x @ kernel), x)

    shapes = jax.ShapeDtypeStruct((48, 64), jnp.float32), jax.ShapeDtypeStruct((64, 64), jnp.float32)
    time = time_of(parse_module(jax.jit(repeated).lower(*shapes).compile().as_text()), 1, H100)
    assert time.flops == 5 * 2 * 48 * 64 * 64 and time.matmuls > 0 == time.attention


@pytest.mark.parametrize(
    ("limit", "rounds"), [("constant(9)", 4), ("get-tuple-element(%state), index=2", None)]
)
def test_a_loop_whose_length_xla_has_forgotten_is_counted_from_its_constants(limit, rounds):
    parts = f"""%less (a: s32[], b: s32[]) -> pred[] {{
  %a = s32[] parameter(0)
  %b = s32[] parameter(1)
  ROOT %is_less = pred[] compare(%a, %b), direction=LT
}}
%condition (state: ()) -> pred[] {{
  %state = (s32[], bf16[8192,8192], s32[]) parameter(0)
  %at = s32[] get-tuple-element(%state), index=0
  %limit = s32[] {limit}
  ROOT %goes_on = pred[] fusion(%at, %limit), kind=kLoop, calls=%less
}}
%body (state: ()) -> () {{
  %state = (s32[], bf16[8192,8192], s32[]) parameter(0)
  %at = s32[] get-tuple-element(%state), index=0
  %x = bf16[8192,8192]{{1,0}} get-tuple-element(%state), index=1
  %two = s32[] constant(2)
  %next = s32[] add(%at, %two)
  {MATMUL}
  ROOT %result = (s32[], bf16[8192,8192], s32[]) tuple(%next, %product, %two)
}}"""
    start = "%start = (s32[], bf16[8192,8192], s32[]) tuple(%one, %x, %one)"
    loop = "%loop = (s32[], bf16[8192,8192], s32[]) while(%start), condition=%condition, body=%body"
    loop += ', backend_config={"known_induction_variable":{"tuple_index":"0"}}'
    time = priced("%one = s32[] constant(1)", start, loop, before=parts)
    assert time.matmuls == pytest.approx((rounds or 1) * MATMUL_SECONDS)
    assert time.uncounted_loops == (rounds is None)


def test_a_call_to_cublas_in_fp8_is_nearly_twice_as_fast():
    narrow = "%narrow = f8e4m3fn[8192,8192]{1,0} parameter(1)"
    call = (
        "%call = (bf16[8192,8192]{1,0}, s8[33554432]{0}) custom-call(%narrow, %narrow), "
        'custom_call_target="__cublas$lt$matmul$f8", backend_config={"lhs_contracting_dimensions":["1"]}'
    )
    assert priced(MATMUL).matmuls == pytest.approx(MATMUL_SECONDS)
    assert priced(narrow, call).matmuls == pytest.approx(MATMUL_SECONDS / 1.9)


def test_a_fusion_pays_for_the_slice_that_it_reads_and_the_part_that_it_updates():
    fused = """%fused (a: bf16[], i: s32[]) -> bf16[] {
  %a = bf16[8192,8192]{1,0} parameter(0)
  %i = s32[] parameter(1)
  %part = bf16[2048,8192]{1,0} dynamic-slice(%a, %i, %i), dynamic_slice_sizes={2048,8192}
  %negated = bf16[2048,8192]{1,0} negate(%part)
  ROOT %updated = bf16[8192,8192]{1,0} dynamic-update-slice(%a, %negated, %i, %i)
}"""
    call = "%fusion = bf16[8192,8192]{1,0} fusion(%x, %at), kind=kLoop, calls=%fused"
    time = priced("%at = s32[] constant(0)", call, before=fused)
    assert time.other_kernels == pytest.approx(2 * X_BYTES / 4 / MEMORY_SPEED)


def test_traffic_counts_where_kernels_wait_for_it():
    start, done = gather("[1,8]<=[8]")
    wire = 15e-6 + 7 * X_BYTES / 360e9
    assert priced(start, done, MATMUL).traffic_within_nodes == pytest.approx(wire)
    beside = priced(start, MATMUL, done)
    assert beside.traffic_within_nodes == pytest.approx(wire - (1 - prices.CONTENTION) * MATMUL_SECONDS)
    assert beside.traffic_between_nodes == 0


def test_a_ring_between_nodes_has_the_network_cards_of_its_members():
    strided = priced(*gather("[8,8]<=[8,8]T(1,0)"), devices=64)
    assert strided.traffic_between_nodes == pytest.approx(50e-6 + 7 * X_BYTES / 40e9)
    whole_nodes = priced(*gather("[4,16]<=[64]"), devices=64)
    assert whole_nodes.seconds == pytest.approx(50e-6 + 15 * X_BYTES / (8 * 40e9))


@pytest.mark.parametrize(
    ("groups", "first"),
    [
        ("{{0,8},{1,9}}", (0, 8)),
        ("[8,2]<=[2,8]T(1,0)", (0, 8)),
        ("mesh['fsdp'=2,'ep'=8] {'fsdp'}", (0, 8)),
        ("mesh['fsdp'=4,'tp'=4] {'tp'}", (0, 1, 2, 3)),
        ("mesh['a'=16] {'a':(2)2}", (0, 4)),
        ("mesh['a'=8,'b'=2], device_ids=([2,8]T(1,0)) {'b'}", (0, 8)),
        ("{}", tuple(range(16))),
    ],
)
def test_a_group_is_read_in_each_of_xlas_forms(groups, first):
    assert collective_of(module_of(gather(groups)[0]).instructions()[-1], 16).group == first


def test_a_copy_to_the_host_takes_the_time_of_its_link():
    start = "%start = (bf16[8192,8192]{1,0:S(5)}, bf16[8192,8192]{1,0}, u32[]) copy-start(%x)"
    done = "%done = bf16[8192,8192]{1,0:S(5)} copy-done(%start)"
    assert priced(start, MATMUL, done).seconds == pytest.approx(15e-6 + X_BYTES / 51.2e9)


def test_an_unknown_kernel_is_counted_as_such():
    time = priced('%call = bf16[8192,8192]{1,0} custom-call(%x), custom_call_target="mine"')
    assert time.opaque_calls == 1 and time.seconds == pytest.approx(2 * X_BYTES / MEMORY_SPEED)


def test_a_model_takes_six_flops_for_each_weight_that_a_token_meets():
    attention = 22 * (2 * 2048 * 2048 + 2 * 2048 * 256)
    feed_forward = 22 * 3 * 2048 * 5632
    weights = attention + feed_forward + 2048 * 32000
    scores = 6 * 100 * 22 * 2048
    model = sx.models.abstract(trial.MODEL)
    assert flops_per_token(model, 100) == 6 * weights + scores
    tied = sx.models.abstract(trial.MODEL | {"tie_word_embeddings": True})
    assert flops_per_token(tied, 100) == 6 * weights + scores

    experts = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    routed = weights + feed_forward + 22 * 2048 * 8
    assert flops_per_token(sx.models.abstract(trial.MODEL | experts), 100) == 6 * routed + scores

    adapted = nnx.eval_shape(lambda model: sx.nn.add_lora(model, "*.o_proj", rank=4, rngs=nnx.Rngs(0)), model)
    assert flops_per_token(adapted, 100) == 4 * weights + 6 * 22 * 2 * 2048 * 4 + scores


def test_only_xlas_complaints_about_memory_are_held_back(capfd):
    with without_memory_complaints():
        os.write(2, b"W0101 hlo_rematerialization.cc:3] Can't reduce memory use below 9GiB\nsomething else\n")
        os.write(2, b"W0101 sort_rewriter.cc:8] Missing deviceless CUB scratch size data for sort.\n")
    os.write(2, b"afterwards\n")
    assert capfd.readouterr().err == "something else\nafterwards\n"
