"""Dense experts on accelerators: one grouped matmul for a layer, forwards and backwards."""
