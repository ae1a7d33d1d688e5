"""Random contractions go through the rules, and are compared with NumPy.

FUZZ_EXAMPLES sets how many.
"""

import os
import random

import numpy as np
import pytest

import tir
from tir.schedule import auto_schedule


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_EXAMPLES", 12))))
@pytest.mark.parametrize("tir_target", ["c"], indirect=True)
def test_a_random_einsum(seed, target, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setenv("OMP_NUM_THREADS", rng.choice("1236"))
    batch, left, right, summed = (letters[: rng.choice(counts)] for letters, counts in ROLES)
    extents = {
        letter: rng.choice([1, 2, 3, 5, 8, 13, 17, 31, 44, 70, 400])
        for letter in batch + left + right + summed
    }
    while np.prod(list(extents.values()), dtype=float) > 2e7:
        extents[max(extents, key=extents.get)] //= 2
    terms = [
        "".join(rng.sample(term, len(term)))
        for term in (batch + left + summed, batch + right + summed, batch + left + right)
    ]
    symbolic = {
        letter: tir.sizes(letter.upper() + "n")[0] for letter in extents if rng.random() < 0.1
    }
    dtype, spec = rng.choice([tir.f32, tir.f32, tir.f64, tir.i32]), "{},{}->{}".format(*terms)
    program = tir.einsum(
        spec, *(dtype[tuple(symbolic.get(one, extents[one]) for one in term)] for term in terms[:2])
    )
    inputs = dict.fromkeys("AB", lambda rng, shape, sizes: rng.integers(-3, 4, shape))
    sizes = [{size.name: extents[letter] for letter, size in symbolic.items()}]
    target.validate(
        auto_schedule(program),
        lambda a, b: np.einsum(spec, a, b, optimize=True),
        sizes,
        inputs=inputs,
    )


ROLES = (
    ("ab", [0, 0, 0, 1, 2]),
    ("ipq", [0, 1, 1, 2, 3]),
    ("jxy", [1, 1, 2, 3]),
    ("klm", [1, 1, 2, 3]),
)
