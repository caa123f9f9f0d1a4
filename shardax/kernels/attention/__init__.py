"""Causal attention in memory that is linear in length."""
