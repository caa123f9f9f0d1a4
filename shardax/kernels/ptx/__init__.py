"""Writing the PTX of one GPU thread from Python, and running PTX in NumPy. Nothing here imports JAX."""
