import collections

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from random_programs import random_program
from random_softmaxes import random_softmax
from schedule_fuzzer import fuzz_one


@pytest.mark.parametrize("number", range(5))
def test_accepted_schedules_are_right_and_refusals_are_real(number):
    counts = collections.Counter()

    @seed(number)
    @settings(phases=[Phase.generate], max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.randoms(use_true_random=True))
    def check(rng):
        fuzz_one((random_softmax if number == 4 else random_program)(rng), rng, counts)

    check()
    assert counts["schedules"] >= 25
