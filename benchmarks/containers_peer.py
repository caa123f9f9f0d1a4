"""For the peers' Python: `containers_peer.py SOURCE FOLDER` writes safetensors again with `torch.save` and as DCP."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.tensor import Shard, distribute_tensor

RANKS = 4


def as_rank(rank: int, source: Path, folder: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=RANKS)
    tensors = {key: value for file in source.glob("*.safetensors") for key, value in load_file(file).items()}
    if rank == 0:
        torch.save(tensors, folder / "model.pt")
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    shards = {key: distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None) for key, t in tensors.items()}
    dcp.save(shards, checkpoint_id=folder / "dcp")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(as_rank, tuple(map(Path, sys.argv[1:])), RANKS)
