"""The GPU kernels: thread programs in PTX, which Pallas Mosaic GPU launches. Only `pallas_launch` imports it."""
