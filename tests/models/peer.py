"""For the peers' Python: `peer.py JOB FOLDER [ADAPTER [SETTINGS]]` maps tokens.npy to logits.npy."""

import json
import sys

import numpy as np


def main(job, folder, adapter=None, settings="{}"):
    tokens = np.load("tokens.npy")
    if job == "mlx":
        from pathlib import Path

        import mlx.core as mx
        from mlx_lm.utils import load_model

        model, _ = load_model(Path(folder))
        model.set_dtype(mx.float32)
        return np.array(model(mx.array(tokens)))

    import torch
    import transformers

    kind = "AutoModelForSequenceClassification" if job == "classify" else "AutoModelForCausalLM"
    model, report = getattr(transformers, kind).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert all("vision" in key or "visual" in key or "modal" in key for key in report["missing_keys"]), report
    if adapter:
        import peft

        torch.manual_seed(0)
        if job in ("new-adapter", "new-adapter-bin"):
            model = peft.get_peft_model(
                model, peft.LoraConfig(init_lora_weights=False, **json.loads(settings))
            )
            model.save_pretrained(adapter, safe_serialization=job == "new-adapter")
        else:
            model = peft.PeftModel.from_pretrained(model, adapter)
    with torch.no_grad():
        return model.eval()(torch.tensor(tokens).long()).logits.numpy()


if __name__ == "__main__":
    np.save("logits.npy", main(*sys.argv[1:]))
