"""Reports that no compiler made."""

import shardax as sx
from shardax.sizing.gpus import parse_gpus


def report_with(gpus, seconds=1.0, **fields):
    count, gpu = parse_gpus(gpus)
    idle = dict.fromkeys(
        ["other_kernels", "traffic_within_nodes", "traffic_between_nodes", "host_copies"], 0.0
    )
    time = sx.sizing.StepTime(
        matmuls=0.75 * seconds, attention=0.25 * seconds, gpus=count, peak_flops=1e15, flops=1e14, **idle
    )
    empty = dict.fromkeys(["state_bytes", "gradient_bytes", "temporary_bytes", "host_bytes", "open_loops"], 0)
    empty |= {"bytes_sent": {}, "bytes_overlapped": {}, "usable_bytes": gpu.usable_bytes}
    return sx.sizing.Fit(gpus=gpus, time=time, **empty | fields)
