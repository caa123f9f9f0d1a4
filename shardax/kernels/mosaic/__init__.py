"""The GPU kernels: thread programs in PTX, which Pallas Mosaic GPU launches. Only `pallas_launch` imports Pallas.

The kernels are in `mma`, `hopper` and `token_attention`. Their Python runs while a step is traced, and an operation
on a `Register` appends an instruction, so the order of the Python is the order of the PTX. They share these words:

    step    the inputs that a block multiplies in one turn of its loop
    stage   the shared memory that holds one step; a block's stages form a ring
    split   a share of the inputs, which warps or blocks multiply side by side and then add up
    slab    four rows of words, which a warp decodes at once
    span    the inputs that one staged row of words, scales or offsets stands for
    pair    two 16-bit floats in one register
    level   the number that a code stands for, before its scale and offset
"""
