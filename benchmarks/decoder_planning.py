"""Planning the largest models, from headers that are made up from their configs."""

import time

import jax
import jax.numpy as jnp

import shardax as sx
from shardax.models.blank_headers import headers_of

QWEN = {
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
DEEPSEEK = {  # transformers' defaults are the sizes of the 671B model
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
LAYOUT = sx.Flat("fsdp", within=sx.Axes(heads="tp", mlp="tp", vocab="tp", experts="ep"))


def in_fp8(config):
    """The headers as DeepSeek publishes them: every projection in e4m3, with a scale for each block."""
    tensors = {}
    for key, view in headers_of(sx.models.abstract(config)).items():
        tensors[key] = jax.ShapeDtypeStruct(view.shape, jnp.float8_e4m3fn if "_proj" in key else view.dtype)
        if "_proj" in key:
            tensors[f"{key}_scale_inv"] = jax.ShapeDtypeStruct(
                [-(-n // 128) for n in view.shape], jnp.float32
            )
    return tensors


def report(name, tensors, config, sizes, quantize=None):
    start = time.perf_counter()
    checkpoint, mesh = sx.open(tensors, config=config), jax.sharding.AbstractMesh(sizes, ("fsdp", "ep", "tp"))
    held = sx.models.plan(checkpoint, mesh=mesh, layouts=LAYOUT, quantize=quantize).device_bytes
    seconds = time.perf_counter() - start
    print(
        f"{name}: {len(tensors):,} tensors, {sum(held) / 1e9:.0f} GB on {len(held)} devices, in {seconds:.1f} s"
    )


def main():
    tensors = dict(headers_of(sx.models.abstract(QWEN)))  # a tensor for each expert: the most keys
    report("Qwen3.5 MoE in bf16", tensors, QWEN, (8, 8, 4))
    report("Qwen3.5 MoE, to 4 bits", tensors, QWEN, (8, 8, 4), sx.Affine(bits=4, group_size=64))
    report("DeepSeek V3 in FP8", in_fp8(DEEPSEEK), DEEPSEEK, (1, 16, 4))


if __name__ == "__main__":
    main()
