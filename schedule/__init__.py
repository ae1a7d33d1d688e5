"""Transforms programs, one proved step at a time."""

from tir.schedule.jit import jit
from tir.schedule.rules import auto_schedule, find_attention
from tir.schedule.schedule import Schedule
from tir.schedule.shards import shard
from tir.schedule.trace import Trace
from tir.schedule.trials import TuningError
from tir.schedule.tuning.cluster import RayExecutor
from tir.schedule.tuning.tune import tune

__all__ = [
    "RayExecutor",
    "Schedule",
    "Trace",
    "TuningError",
    "auto_schedule",
    "find_attention",
    "jit",
    "shard",
    "tune",
]
