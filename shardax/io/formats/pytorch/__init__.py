"""What PyTorch and DeepSpeed write. Nothing here imports them, and nothing in a file is imported or called."""
