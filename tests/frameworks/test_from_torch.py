import pytest
import torch
from torch import nn
from torch.testing import assert_close
from with_torch import CLOSE, normal

import tir
from tir.codegen import build


def test_a_module_s_weights_become_constants():
    net = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.Linear(5, 4)).eval()
    x = normal(7, 2, 2).permute(2, 1, 0)
    program = tir.from_torch(net, x)
    assert str(program).startswith("def Sequential(input: f32[2, 2, 7], out: f32[2, 3, 4]):")
    assert tir.parse(str(program)) == program
    assert_close(build(program)(x), net(x), **CLOSE)


def test_arguments_and_results():
    def step(state, unused, x, scale):
        state["sum"].add_(x)
        return x, (state["sum"] * scale).T, None

    total, x = torch.ones(2, 3), normal(2, 3)
    program = tir.from_torch(step, {"sum": total}, x, x, 0.5)
    assert [one.name for one in program.params] == ["state_sum", "unused", "x", "out_0", "out_1"]
    assert_close(build(program)(total, x, x), (x, (x + 1).T / 2))
    assert_close(total, x + 1)


@pytest.mark.parametrize(
    ("fn", "example", "message"),
    [
        (lambda x: x.sort().values, normal(3), "aten.sort.default cannot be compiled"),
        (lambda z: z, normal(3).cfloat(), "argument z: programs do not have the type"),
        (lambda x: x if x.sum() > 0 else -x, normal(3), "PyTorch cannot trace"),
        (nn.BatchNorm1d(3), normal(2, 3), "changes running_mean"),
    ],
)
def test_refusals(fn, example, message):
    with pytest.raises(tir.ProgramError, match=message):
        tir.from_torch(fn, example)
