"""No kernel is used on a GPU before it has matched XLA there."""
