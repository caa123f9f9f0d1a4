"""Boxes, flat intervals and strided index maps, in plain Python and NumPy."""
