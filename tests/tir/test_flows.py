"""isl's answers to "which write does this read see?", against running through the executions one by one."""

import contextlib
import random
from collections import Counter

import pytest
from enumerated_flows import assert_flows_agree
from random_programs import random_program
from random_steps import Steps, step_names

import tir
from tir.schedule import Schedule


@pytest.mark.parametrize("seed", range(30))
def test_flows_of_random_schedules(seed):
    rng, counts = random.Random(seed), Counter()
    while not counts["flows"]:
        try:
            sch = Schedule(tir.parse(random_program(rng)))
        except tir.ProgramError:
            continue
        steps = Steps(sch, rng, "c", lambda name, *args, sch=sch: getattr(sch, name)(*args))
        for _ in range(4):
            with contextlib.suppress(tir.ScheduleError):
                getattr(steps, rng.choice(step_names("c")))()
        counts["flows"] += assert_flows_agree(sch.program, size=3)
