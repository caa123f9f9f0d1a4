"""Porting from PyTorch: rules from layer types, help with the names, and a check of the outputs."""
