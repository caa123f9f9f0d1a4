"""Rank records and write items: for ranks that write to their own disks, and for other writers.

sx.records.write(f"rank-{rank}.safetensors", sx.records.take(state, rank, save_id="step-100"))
state = sx.records.load(state, sx.records.repartition(folder, rank, world), rank=rank)
"""

from shardax.io.formats.records.rank_file import read, write
from shardax.io.formats.records.rank_set import repartition
from shardax.io.formats.records.record import Record
from shardax.state.live_records import load, take
from shardax.state.write_items import WriteItem, box_values, write_items

__all__ = ["Record", "WriteItem", "box_values", "load", "read", "repartition", "take", "write", "write_items"]
