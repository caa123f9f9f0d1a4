"""Quantization formats, the packed array, and the way between packed and dense values."""
