"""For the peers' Python: writes a model as GGUF, DCP and `torch.save`, with the logits of what each holds."""

import json
import sys

import gguf
import numpy as np
import torch
import torch.distributed.checkpoint as dcp
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

TYPES = gguf.GGMLQuantizationType
KINDS = {"attn_q": TYPES.Q4_0, "attn_k": TYPES.Q5_1, "ffn_up": TYPES.Q4_1, "ffn_down": TYPES.Q5_0}


def write_gguf(model, name):
    """It leaves the values that the file decodes to in `model`."""
    config, writer = model.config, gguf.GGUFWriter("model.gguf", "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    tokenizer = json.loads(Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).to_str())
    vocabulary, added = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([3 if at in added else 1 for at in range(len(vocabulary))])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_eos_token_id(config.eos_token_id)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        own, values = names.get_name(key, (".weight",)), parameter.detach().numpy()
        module = own.split(".")[-2]
        kind = KINDS.get(module, TYPES.Q8_0) if values.ndim == 2 else TYPES.F32
        stored = gguf.quantize(values, kind).copy()
        values[...] = gguf.dequantize(stored, kind)
        if module in ("attn_q", "attn_k"):
            halves = stored.reshape(-1, 2, config.head_dim // 2, stored.shape[-1])
            stored = halves.swapaxes(1, 2).reshape(stored.shape)
        writer.add_tensor(own, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


@torch.no_grad()
def main(name, text):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    found = {"tokens": tokens, "dense": model(tokens).logits}
    model.config.save_pretrained("dcp")
    model.config.save_pretrained("torch")
    state = {key: value.bfloat16() for key, value in model.state_dict().items()}
    dcp.save({"model": state}, checkpoint_id="dcp", no_dist=True)
    torch.save(state, "torch/pytorch_model.bin")
    write_gguf(model, name)
    np.savez("expected", **found, gguf=model(tokens).logits)


if __name__ == "__main__":
    main(*sys.argv[1:])
