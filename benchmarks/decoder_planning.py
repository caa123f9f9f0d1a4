"""Planning a Qwen3.5 MoE of 60 layers and 512 experts for 256 devices, from made-up headers."""

import time

import jax

import shardax as sx
from shardax.models.blank_headers import headers_of

CONFIG = {
    "model_type": "qwen3_5_moe_text",
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "hidden_size": 4096,
    "num_hidden_layers": 60,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 64,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024,
}
MESH = jax.sharding.AbstractMesh((8, 8, 4), ("fsdp", "ep", "tp"))
LAYOUT = sx.Flat("fsdp", within=sx.Axes(heads="tp", mlp="tp", vocab="tp", experts="ep"))


def main():
    checkpoint = headers_of(sx.models.abstract(CONFIG))  # a tensor for each expert: the most keys
    print(checkpoint)
    for quantize in (None, sx.Affine(bits=4, group_size=64)):
        start = time.perf_counter()
        held = sx.models.plan(checkpoint, mesh=MESH, layouts=LAYOUT, quantize=quantize).device_bytes
        seconds = time.perf_counter() - start
        print(f"{quantize or 'bf16'}: {len(held)} devices of up to {max(held):,} bytes, in {seconds:.1f} s")


if __name__ == "__main__":
    main()
