"""What `torch.compile(backend="tir")` promises besides the values of single operators."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from with_torch import CLOSE, compiled, normal, same

import tir
from tir.frontend.torch.segments import Segment
from tir.ir.arith import is_affine
from tir.ir.expr import Load
from tir.ir.traversal import find
from tir.schedule import Schedule
from tir.schedule.records import Records
from tir.schedule.trials import Task


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_strides_are_eager_s():
    x = normal(2, 3, 4, 5)
    others = (
        x.to(memory_format=torch.channels_last),
        normal(2, 3, 4, 11)[..., 1::2],
        x[:1].expand_as(x),
    )
    calls = [(one,) for one in (x, *others)]
    same(lambda x: (x.relu() + 1, (x * 2).mT[0]), *calls, close={"check_stride": True})


def test_results_alias_what_they_do_in_eager_mode():
    def fn(x):
        y = x + 1
        return x[1], x.clone(), y, y.T, y.clone()

    x = normal(3, 4)
    row, copied, y, transposed, other = compiled(fn)[0](x)
    assert row.data_ptr() == x[1].data_ptr() and transposed.data_ptr() == y.data_ptr()
    assert len({one.data_ptr() for one in (x, copied, y, other)}) == 4


def test_arguments_are_read_before_they_change():
    def fn(previous, state):
        previous.copy_(state.T)
        state.mul_(3).add_(previous)
        return state - previous

    same(fn, (torch.zeros(5, 5), normal(5, 5)), (torch.zeros(5, 5).T, normal(5, 5)))


def test_a_cache_is_updated_in_place():
    def step(cache, row, at):
        cache.index_copy_(0, at, row.exp())
        cache[0, :2] += 1
        return cache.sum(0)

    report = same(step, (normal(500, 6), normal(1, 6), torch.tensor([7])))
    (program,) = report.programs
    assert all(500 not in buffer.shape for buffer in program.temporaries)


def test_a_new_length_compiles_nothing():
    linear = nn.Linear(6, 12).requires_grad_(False)

    def layer(x):
        q, k, v = linear(x).unflatten(2, (3, 2, 2)).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.mT / x.shape[1]).tril() @ v
        return mixed.transpose(1, 2).flatten(2)[:, x.shape[1] // 2 :] + torch.arange(4)

    calls = [(normal(batch, length, 6),) for batch, length in ((3, 7), (2, 19), (5, 4))]
    report = same(layer, *calls, dynamic=True)
    (group,) = report.groups
    assert all(is_affine(one) for load in find(group.program, Load) for one in load.indices)


def test_what_has_no_loops_runs_in_pytorch_between_kernels():
    def fn(x):
        ordered = (x * 2).T.sort(1).values
        return F.dropout(ordered + 1, 0.3), torch.fft.fft(ordered).abs() - torch.rand(3)

    def seeded(run):
        torch.manual_seed(1)
        return run(normal(3, 4))

    fast, report = compiled(fn, fallback=True)
    assert_close(seeded(fast), seeded(fn))
    assert len(report.programs) >= 2
    assert "aten.sort.default: there are no loops for it (File" in str(report)
    assert "aten.rand.default: it draws random numbers" in str(report)


def test_without_fallback_the_operator_and_the_line_are_named():
    with pytest.raises(Exception, match=r"aten.sort.*\n.*test_torch_backend.py") as caught:
        compiled(lambda x: x.sort().values)[0](normal(3))
    assert isinstance(caught.value.inner_exception, tir.ProgramError)


def test_a_kernel_that_is_refused_runs_in_pytorch(monkeypatch):
    def refuse(*_):
        raise tir.ProgramError("it is too hard")

    monkeypatch.setattr(Segment, "finish", refuse)
    report = same(lambda x: (x * 1.25).T.max(0), (normal(3, 2),), fallback=True)
    assert not report.programs and "its kernel was refused, as it is too hard" in str(report)


def network():
    layers = (
        nn.Conv2d(3, 24, 3, 2, 1),
        nn.BatchNorm2d(24),
        nn.GELU(),
        nn.Flatten(),
        nn.Linear(216, 20),
    )
    return nn.Sequential(*layers)


def test_training_follows_eager_mode():
    theirs, x, labels = network(), normal(6, 3, 5, 5), torch.arange(6)
    ours = copy.deepcopy(theirs)
    for model, run in (ours, compiled(ours)[0]), (theirs, theirs):
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(run(x), labels).backward()
            optimizer.step()
    assert_close(ours.state_dict(), theirs.state_dict(), **CLOSE)


@torch.no_grad()
def test_a_weight_that_changes_is_seen():
    net, x = nn.Linear(7, 20), normal(40, 7)
    fast = compiled(net)[0]
    fast(x)
    net.weight.data.mul_(2)
    assert_close(fast(x), net(x), **CLOSE)


@torch.no_grad()
def test_frozen_weights_are_packed_once_for_each_module():
    first, second, x = nn.Linear(70, 50), nn.Linear(70, 50), normal(40, 70)
    fast, report = compiled(lambda net, x: net(x), freeze=True)
    want = first(x)
    assert_close(fast(first, x), want, **CLOSE)
    assert_close(fast(second, x), second(x), **CLOSE)
    assert len(report.programs) == 1

    first.weight.zero_()
    assert_close(fast(first, x), want, **CLOSE)
    weight = weakref.ref(second.weight)
    del second
    gc.collect()
    assert weight() is None


def scaled_sum(x):
    return (x * 3).sum(1)


def test_a_group_takes_a_schedule_by_hand_or_from_records(tmp_path):
    x = normal(8, 9)
    (group,) = same(scaled_sum, (x,)).groups
    sch = Schedule(group.program)
    sch.split(sch.get_loops("sum_1_out")[0], [None, 3])
    records = tmp_path / "tuning.db"
    Records(records, create=True).add_winner(Task.here(group.program, "c", {}), sch.trace.to_json())

    for origin, options in ("hand", {"schedules": [sch]}), ("records", {"records": records}):
        report = same(scaled_sum, (x,), **options)
        assert (report.groups[0].origin, report.programs) == (origin, [sch.program])


def test_the_next_compile_finds_its_kernel_in_the_cache(monkeypatch):
    before = same(scaled_sum, (normal(5, 9),))
    monkeypatch.delattr(Segment, "finish")
    monkeypatch.delattr("tir.codegen.c.runner.lower")
    assert same(scaled_sum, (normal(5, 9),)).groups == before.groups


def test_a_long_compile_shows_progress(monkeypatch, capsys):
    def chain(x):
        for _ in range(30):
            x = (x @ x).softmax(0) if _ % 2 else x @ x.T
        return x

    monkeypatch.setattr("tir.torch.compiling.QUIET_SECONDS", 0)
    same(chain, (normal(3, 3),))
    assert "tir: scheduling the inference graph: 100%" in capsys.readouterr().err


def test_the_cuda_target_in_the_emulator():
    def fn(x, w, at):
        return F.layer_norm(F.embedding(at, x) @ w, (5,)).relu()

    args = normal(9, 7), normal(7, 5), torch.tensor([3, 8, 0])
    report = same(fn, args, target="cuda:sm_80", emulate=True)
    assert "threadIdx.x" in str(report.programs[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frezee": True}, "no option named 'frezee'; did you mean freeze"),
        ({"freeze": "no"}, "freeze is True or False"),
        ({"schedules": "split"}, "a list of Schedules"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        compiled(scaled_sum, **options)[0](normal(2, 2))


@torch.no_grad()
def test_convolutions_keep_their_channels_last_between_the_ends():
    net = nn.Sequential(
        nn.Conv2d(3, 18, 3, 2, 1),
        nn.BatchNorm2d(18),
        nn.ReLU(),
        nn.Conv2d(18, 18, 3, padding=1, groups=18),
        nn.ConvTranspose2d(18, 17, (3, 4), (2, 3), 1, dilation=(2, 1)),
        nn.MaxPool2d(2),
    ).eval()
    (group,) = same(net, (normal(2, 3, 9, 7),), freeze=True).groups
    images = [one.shape for one in group.program.temporaries if one.shape[0] in (2, 40)]
    assert len(images) > 3 and all(shape[-1] in (3, 17, 18) for shape in images)


@torch.no_grad()
@pytest.mark.parametrize("groups", [2, 5])
def test_each_group_of_a_convolution_is_a_product_with_its_channels_last(groups):
    net = nn.Sequential(nn.Conv2d(10, 40, (3, 2), (2, 1), 1, groups=groups), nn.ReLU()).eval()
    x = normal(2, 10, 7, 6)
    x[0, 0, 3, 3] = torch.inf  # it must stay in its group
    (group,) = same(net, (x,), freeze=True).groups
    shapes = [one.shape for one in group.program.temporaries]
    assert (2, 9, 8, 10) in shapes and (56, groups, 40 // groups) in shapes


def test_decoding_reads_only_the_filled_part_of_a_cache():
    def step(q, k, v, position):
        k, v = (x[:, :, None].expand(1, 2, 3, 300, 32).reshape(1, 6, 300, 32) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, (torch.arange(300) <= position)[None])

    fast, _ = compiled(step)
    q, k, v = normal(1, 6, 1, 32), normal(1, 2, 300, 32), normal(1, 2, 300, 32)
    for position in map(torch.tensor, (299, 64, 10, -1)):
        want = step(q, k, v, position)
        assert_close(fast(q, k, v, position), want, **CLOSE)
        unread = torch.arange(300)[:, None] > position + 64
        poisoned = (x.masked_fill(unread, torch.nan) for x in (k, v))
        assert_close(fast(q, *poisoned, position), want, **CLOSE)


def test_what_many_windows_read_is_computed_once():
    (group,) = same(lambda x: F.avg_pool2d(F.gelu(x), 5, 1), (normal(1, 2, 30, 30),)).groups
    (line,) = (line for line in str(group.program).splitlines() if "erf" in line)
    assert "tir.sum" not in line


def test_a_product_of_shuffled_windows_reads_a_copy():
    def windows(x, w):
        return (x.view(3, 2, 3, 2, 8).transpose(1, 2).reshape(36, 8) @ w).relu()

    (group,) = same(windows, (normal(6, 6, 8), normal(8, 20))).groups
    assert "tir.sum(view[i0, k] * arg1_1[k, i1]" in str(group.program).replace("unsafe_", "")


def test_a_product_of_signed_bytes():
    a, b = ((normal(*shape) * 99).clamp(-128, 127).to(torch.int8) for shape in ((17, 40), (40, 24)))
    same(torch._int_mm, (a, b))


@torch.no_grad()
def test_buffers_are_frozen_but_a_cache_at_a_fixed_address_is_not():
    net, cache, x = nn.Module(), normal(30, 20), normal(9, 30)
    net.register_buffer("table", normal(30, 20) + 1)
    torch._dynamo.mark_static_address(cache)
    fast, table = compiled(lambda x: x @ net.table + x @ cache, freeze=True)[0], net.table.clone()
    fast(x)
    cache.neg_(), net.table.zero_()
    assert_close(fast(x), x @ table + x @ cache, **CLOSE)


def test_the_windows_of_a_dynamic_convolution_stay_fixed():
    calls = [
        (normal(2, 3, length), normal(4, 3, 2), step) for length, step in ((9, 2), (12, 2), (9, 3))
    ]
    report = same(lambda x, w, step: F.conv1d(x, w, stride=step), *calls, dynamic=True)
    assert len(report.programs) == 2 and "f32[4, 3, 2]" in str(report.programs[0])
