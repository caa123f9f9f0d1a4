"""The llama.cpp side of decoding.py, which runs it with a Python that has it. Prints one line of JSON.

The model is written as GGUF, and llama.cpp's own quantizer makes Q4_0 of it, in a process of its own so
that the peak memory is that of decoding.
"""

import ctypes
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import gguf
import huggingface_hub
import llama_cpp
import numpy as np
from safetensors import safe_open

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE}


def describe(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def tensors(folder, config):
    """Each tensor under its GGUF name."""
    names = gguf.get_tensor_name_map(ARCHITECTURES[config["model_type"]], config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    with safe_open(folder / "model.safetensors", "pt") as stored:
        for key in stored.offset_keys():
            array = stored.get_tensor(key).float().numpy()
            if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring pairs
                array = array.reshape(-1, 2, half_head, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
            if "input_linear" in key:
                for name, half in zip(("gate", "up"), np.split(array, 2, 1), strict=True):
                    yield f"blk.{key.split('.')[2]}.ffn_{name}_exps.weight", half
            else:
                yield names.get_name(key, try_suffixes=(".weight",)), array


def write_q4_0(name, path):
    folder = Path(
        huggingface_hub.snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    )
    config, dense = json.loads((folder / "config.json").read_text()), path.with_suffix(".dense")
    writer = gguf.GGUFWriter(dense, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config["model_type"]]])
    describe(writer, config)
    for key, array in tensors(folder, config):
        writer.add_tensor(
            key, array.astype(np.float32 if array.ndim == 1 or "gate_inp" in key else np.float16)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    sys.exit(llama_cpp.llama_model_quantize(bytes(dense), bytes(path), ctypes.byref(settings)))


def generate(context, vocab, prompt, new_tokens, now):
    """The greedy tokens, and the time at the start and after each."""
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
    times, tokens, pending = [now()], [], prompt
    for _ in range(new_tokens):
        ids = (llama_cpp.llama_token * len(pending))(*pending)
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(ids, len(pending))):
            sys.exit("llama.cpp could not decode.")
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), (vocab,))
        pending = [int(logits.argmax())]
        tokens += pending
        times.append(now())
    return tokens, times


def timed(path, prompt, new_tokens, runs, one_core):
    now = time.process_time if one_core else time.perf_counter
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    settings = llama_cpp.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = 1 if one_core else os.cpu_count()
    context = llama_cpp.llama_init_from_model(model, settings)
    vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    tokens, times = zip(
        *(generate(context, vocab, prompt, new_tokens, now) for _ in range(runs)), strict=True
    )
    return {"times": times, "tokens": tokens[0], "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}


def main():
    name, *job = json.loads(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        writing = multiprocessing.get_context("spawn").Process(target=write_q4_0, args=(name, path))
        writing.start()
        writing.join()
        if writing.exitcode:
            sys.exit(f"{name} could not be written as GGUF.")
        print(json.dumps(timed(path, *job)))


if __name__ == "__main__":
    main()
