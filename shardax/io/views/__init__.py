"""Lazy arrays that say which stored elements fill a box."""
