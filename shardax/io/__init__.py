"""The one engine that reads and writes checkpoints of every kind."""
