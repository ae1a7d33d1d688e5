"""Transforms programs, one proved step at a time."""

from tir.schedule.jit import jit
from tir.schedule.rules import auto_schedule, find_attention
from tir.schedule.schedule import Schedule
from tir.schedule.shards import shard
from tir.schedule.trace import Trace

__all__ = ["Schedule", "Trace", "auto_schedule", "find_attention", "jit", "shard"]
