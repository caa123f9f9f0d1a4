"""Quantizing with data: watching a model's products, correcting rounding errors, and measuring what is lost."""
