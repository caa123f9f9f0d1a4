"""Generating tokens: the loop, its compiled steps and the sampler."""
