"""The number that each code stands for, in the published small floats and tables."""

import ml_dtypes
import numpy as np


def _every_value(dtype: type, count: int) -> tuple[float, ...]:
    return tuple(np.arange(count, dtype=np.uint8).view(dtype).astype(np.float64).tolist())


E2M1 = _every_value(ml_dtypes.float4_e2m1fn, 16)
E4M3 = _every_value(ml_dtypes.float8_e4m3fn, 256)
E8M0 = _every_value(ml_dtypes.float8_e8m0fnu, 256)

NF4_TABLE = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)
