"""The back end in plain XLA. It runs anywhere, and is tuned for the CPU."""
