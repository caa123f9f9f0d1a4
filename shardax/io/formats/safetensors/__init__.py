"""Safetensors files, alone or sharded under an index."""
