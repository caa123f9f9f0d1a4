"""For the peers' Python: `peer.py JOB FOLDER [ADAPTER [SETTINGS]]` maps tokens.npy to logits.npy."""

import json
import sys

import numpy as np


def rotary_settings(folder):
    """As mlx-lm reads them."""
    settings = json.loads((folder / "config.json").read_text())["rope_parameters"]
    return {
        "rope_theta": settings["rope_theta"],
        "rope_scaling": None if settings["rope_type"] == "default" else settings,
    }


def new_mlx_adapter(model, folder, parameters):
    import mlx.core as mx
    from mlx.utils import tree_flatten, tree_map
    from mlx_lm.tuner.utils import linear_to_lora_layers

    mx.random.seed(0)
    model.freeze()
    linear_to_lora_layers(model, 1, parameters)
    model.update(tree_map(lambda x: 0.1 * mx.random.normal(x.shape), model.trainable_parameters()))
    folder.mkdir()
    mx.save_safetensors(
        str(folder / "adapters.safetensors"), dict(tree_flatten(model.trainable_parameters()))
    )
    config = {"fine_tune_type": "lora", "num_layers": 1, "lora_parameters": parameters}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    model.eval()


def main(job, folder, adapter=None, settings="{}"):
    tokens = np.load("tokens.npy")
    if job == "mlx":
        from pathlib import Path

        import mlx.core as mx
        from mlx_lm.utils import load_model

        model, _ = load_model(Path(folder), model_config=rotary_settings(Path(folder)) if adapter else None)
        model.set_dtype(mx.float32)
        if adapter:
            new_mlx_adapter(model, Path(adapter), json.loads(settings))
        return np.array(model(mx.array(tokens)))

    import torch
    import transformers

    kind = "AutoModelForSequenceClassification" if job == "classify" else "AutoModelForCausalLM"
    model, report = getattr(transformers, kind).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert all(
        "vision" in key or "visual" in key or "modal" in key
        for key in report["missing_keys"]
        if not (adapter and key == "score.weight")
    ), report
    if adapter:
        import peft

        torch.manual_seed(0)
        settings = json.loads(settings)
        if vocab := settings.pop("vocab", None):
            model.resize_token_embeddings(vocab)
        if job in ("new-adapter", "new-adapter-bin"):
            model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **settings))
            for name, weight in model.named_parameters():
                if any(part in name for part in ("modules_to_save", "trainable_tokens_delta", "magnitude")):
                    weight.data += 0.1 * torch.randn_like(weight)
            model.save_pretrained(adapter, safe_serialization=job == "new-adapter")
        else:
            model = peft.PeftModel.from_pretrained(model, adapter)
    with torch.no_grad():
        return model.eval()(torch.tensor(tokens).long()).logits.numpy()


if __name__ == "__main__":
    np.save("logits.npy", main(*sys.argv[1:]))
