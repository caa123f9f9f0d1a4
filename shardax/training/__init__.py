"""Gradients, scans and optimizers for parameters in flat and ragged shards."""
