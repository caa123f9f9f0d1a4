"""The Pallas Mosaic GPU kernels. Only `launching` and the kernels themselves import Pallas."""
