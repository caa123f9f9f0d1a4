"""For the peers' Python: `torch_side.py JOB ...` runs PyTorch, and writes its results into the current folder."""

import sys

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn


def recorded(model, *inputs):
    """Each module's output, as docs/porting.md records them."""
    outputs = {}

    def keep(name, output):
        output = output if torch.is_tensor(output) else output[0]
        outputs.setdefault(name, output.clone(memory_format=torch.contiguous_format))

    for name, module in model.named_modules():
        module.register_forward_hook(lambda _, __, output, name=name: keep(name or "result", output))
    with torch.no_grad():
        model.eval()(*inputs)
    return outputs


class Zoo(nn.Module):
    """One layer of each kind, most of them square, so that no shape would betray a wrong rule."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)
        self.grouped = nn.Conv2d(4, 4, 3, padding=1, groups=2)
        self.batch = nn.BatchNorm2d(4)
        self.act = nn.PReLU()
        self.up = nn.ConvTranspose2d(4, 4, 2, stride=2)
        self.mirrored = nn.ConvTranspose2d(4, 4, (3, 2))
        self.group = nn.GroupNorm(2, 4)
        self.line = nn.Conv1d(4, 8, 3)
        self.embed = nn.Embedding(8, 8)
        self.shift = nn.Parameter(torch.zeros(1, 8))
        self.attn = nn.MultiheadAttention(8, 2, batch_first=True)
        self.cross = nn.MultiheadAttention(8, 2, batch_first=True, kdim=4, vdim=4)
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)) for _ in range(2))
        self.rms = nn.RMSNorm(8, eps=1e-6)

    def forward(self, x):
        x = self.act(self.batch(self.grouped(self.conv(x))))
        pixels = self.group(self.mirrored(self.up(x))).flatten(2)
        x, pixels = self.line(pixels).mT + self.embed(torch.tensor([3])) + self.shift, pixels.mT
        x = self.cross(self.attn(x, x, x)[0] + x, pixels, pixels)[0] + x
        for block in self.blocks:
            x = block(x)
        return self.rms(x)


def zoo():
    """Writes tests/fixtures/porting."""
    torch.manual_seed(0)
    model, x = Zoo(), torch.randn(1, 4, 2, 2)
    for name, tensor in model.state_dict().items():
        tensor.copy_(torch.rand(tensor.shape) + (6 if "tracked" in name else 0.5 if "_var" in name else -0.5))
    save_file(model.state_dict(), "model.safetensors")
    save_file(recorded(model, x) | {"input": x}, "outputs.safetensors")


class Residual(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        stride = width // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        shortcut = [nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)]
        self.downsample = nn.Sequential(*shortcut * (stride - 1))

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        for stage, width in enumerate((64, 128, 256, 512), 1):
            blocks = Residual(max(width // 2, 64), width), Residual(width, width)
            self.add_module(f"layer{stage}", nn.Sequential(*blocks))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def pixels():
    return torch.tensor(np.load("pixels.npy")).permute(0, 3, 1, 2)


def resnet(weights):
    model = ResNet18()
    model.load_state_dict(load_file(weights))
    save_file(recorded(model, pixels()), "outputs.safetensors")


def _vit(folder, for_peft=False):
    import transformers

    # PEFT cannot wrap a layer that is still compressed.
    options = (
        {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)} if for_peft else {}
    )
    model, report = transformers.AutoModelForImageClassification.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def vit(folder):
    save_file(recorded(_vit(folder), pixels()), "outputs.safetensors")


def tuned_vit(base, adapter, *others):
    """The logits of the adapter over its base, and those of other exports."""
    import peft

    models = [peft.PeftModel.from_pretrained(_vit(base, True), adapter), *map(_vit, others)]
    with torch.no_grad():
        np.save("logits.npy", [model.eval()(pixel_values=pixels()).logits.numpy() for model in models])


def new_vit_adapter(folder):
    import peft

    config = peft.LoraConfig(
        r=2,
        target_modules=["k_proj", "o_proj", "fc2"],
        modules_to_save=["classifier"],
        init_lora_weights=False,
    )
    model = peft.get_peft_model(_vit(folder, True), config)
    with torch.no_grad():
        model.classifier.modules_to_save.default.weight.mul_(2)
        np.save("logits.npy", model.eval()(pixel_values=pixels()).logits.numpy())
    model.save_pretrained("theirs")


def adapted_zoo(fixtures, adapter):
    import peft

    model, x = Zoo(), load_file(f"{fixtures}/outputs.safetensors")["input"]
    model.load_state_dict(load_file(f"{fixtures}/model.safetensors"))
    model = peft.PeftModel.from_pretrained(model, adapter).eval()
    with torch.no_grad():
        np.save("logits.npy", model(x).numpy())
    model.save_pretrained("theirs")


def renamed_types():
    """The model types that transformers has renames for, by type or by class."""
    import re

    from transformers.conversion_mapping import get_checkpoint_conversion_mapping as renames
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    def renames_linears(name):
        harmless = re.compile(r"expert|block_sparse_moe|bias\W*$|norm|conv", re.IGNORECASE)
        patterns = (getattr(step, "source_patterns", None) or [""] for step in renames(name) or ())
        return any(not harmless.search(pattern) for own in patterns for pattern in own)

    classes = {kind: name.removesuffix("Config") + "Model" for kind, name in CONFIG_MAPPING_NAMES.items()}
    np.save(
        "logits.npy", [kind for kind in classes if renames_linears(kind) or renames_linears(classes[kind])]
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
