"""Checking and timing the kernels on the device at hand."""
