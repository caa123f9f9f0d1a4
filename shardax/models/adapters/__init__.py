"""LoRA adapters in other tools' files."""
