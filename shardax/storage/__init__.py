"""Checkpoints and the lazy views over their tensors."""
