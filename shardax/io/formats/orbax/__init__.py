"""Orbax checkpoints, ours and stock."""
