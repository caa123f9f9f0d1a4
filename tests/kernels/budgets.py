"""The most instructions that a kernel's inner loop may take for each weight, and launches a decode step."""

import jax.numpy as jnp

import shardax as sx
from shardax.quant.formats import FP8, NF4, NVFP4, Integer

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32

# A format with the dtypes of x and of its scales.
FORMATS = {
    "affine4": (sx.Affine(), BF16, BF16),
    "affine4, float16 scales": (sx.Affine(4, 32), BF16, F16),
    "int4, zero points": (Integer(4, 128, symmetric=False), F16, F16),
    "affine8": (sx.Affine(8, 64), BF16, F16),
    "int8": (sx.Int8(), BF16, BF16),
    "mxfp4": (sx.MXFP4(), BF16, BF16),
    "nvfp4": (NVFP4(), BF16, BF16),
    "fp8": (FP8(128), BF16, F32),
    "nf4": (NF4(), BF16, F32),
}

# The rows to compile for. sm86 and sm89 get the same machine code, so they share the work.
ROWS = {80: (1, 16, 256), 86: (16,), 89: (256,), 90: (1, 16, 32, 256), 100: (16, 256), 120: (16, 256)}

# All instructions in the decode, the prefill and the hopper kernel, then those on the integer pipe in any.
BUDGETS = {
    "affine4": (3.1, 3.5, 2.5, 1.2),
    "affine4, float16 scales": (3.5, 3.5, 2.6, 1.4),
    "int4, zero points": (2.8, 3.7, None, 1.2),
    "affine8": (4.3, 3.6, 2.0, 1.2),
    "int8": (3.3, 3.8, 2.2, 1.1),
    "mxfp4": (3.8, 4.5, 3.5, 1.6),
    "nvfp4": (3.5, 4.3, 3.3, 1.5),
    "fp8": (5.2, 5.9, 4.3, 1.7),
    "nf4": (3.9, 4.9, 3.9, 2.5),
}

_SHARED = {"num_attention_heads": 32, "head_dim": 128, "vocab_size": 128256, "dtype": "bfloat16"}
_LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
_QWEN3_30B = {"hidden_size": 2048, "intermediate_size": 6144, "num_key_value_heads": 4}
_EXPERTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
STEP_CONFIGS = {
    "llama": {"model_type": "llama"} | _SHARED | _LLAMA_8B,
    "qwen3_moe": {"model_type": "qwen3_moe"} | _SHARED | _QWEN3_30B | _EXPERTS,
}
STEP_BATCHES = (1, 8)
LAUNCHES_A_LAYER = {"llama": 14, "qwen3_moe": 24}
