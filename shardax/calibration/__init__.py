"""Quantizing with data: tracing a model's matmuls, correcting rounding errors, and measuring what is lost."""
