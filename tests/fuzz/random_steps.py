"""Draws steps for a schedule, with arguments that have a fair chance of being accepted."""

import contextlib

from random_edits import edited

import tir
from tir.analysis.statements import as_sum
from tir.ir.dtypes import STRONG
from tir.ir.stmt import BOUND, Block
from tir.ir.traversal import find
from tir.ir.tree import reads, touched
from tir.schedule import Schedule

LAYOUTS = [
    lambda *i: i[::-1],
    lambda *i: (*i[:-1], i[-1] // 4, i[-1] % 4),
    lambda *i: (i[-1] // 3, *i[:-1], i[-1] % 3),
    lambda *i: (*i[:-1], i[-1] * 2 + 1),
    lambda *i: (*i[:-1], i[-1] + i[0]),
    lambda *i: (i[0] % 2, i[0] // 2, *i[1:]),
    lambda *i: (i[0] % 3, *i[1:]),
    "{0,1:T(2,4)(2,1)}",
    "{0:T(2,2)}",
]
FOLDS = [
    lambda *i: (*(first % 2 for first in i[:1]), *i[1:]),
    lambda *i: (*i[:-1], *(last % 3 for last in i[-1:])),
    lambda *i: (sum(i) % 3, *i[1:]),
    lambda *i: i[1:],
    lambda *i: i[::-1],
]
for dtype in STRONG:
    described = tir.parse(
        f"def f(D: {dtype}[2], S: {dtype}[2]):\n for i in range(2):\n  D[i] = S[i]"
    )
    for target in ("c", "cuda"):
        tir.define_intrinsic(
            f"pair_{target}_{dtype}",
            described,
            "($D)[1] = ($S)[1], ($D)[0] = ($S)[0];",
            target=target,
        )


class Steps:
    """Each public method takes one step, or a few that belong together, by `take(name, *args)`."""

    def __init__(self, sch, rng, target, take):
        self.sch, self.rng, self.target, self.take = sch, rng, target, take
        self.original = sch.program

    def _blocks(self, test=lambda block: True):
        blocks = list(find(self.sch.program.body, Block))
        return [block for block in blocks if test(block)] or blocks

    def _block(self, test=lambda block: True):
        return self.rng.choice(self._blocks(test))

    def _loops(self, block=None):
        name = (block or self._block()).name
        return self.sch.get_loops(name) or [self.take("add_unit_loop", name)]

    def _loop(self, block=None):
        return self.rng.choice(self._loops(block))

    def _producer(self):
        return self._block(lambda block: self.sch.program.is_temporary(block.target.buffer))

    def _temporary(self):
        return self._producer().target.buffer

    def _consumer(self):
        return self._block(
            lambda block: any(self.sch.program.is_temporary(load.buffer) for load in reads(block))
        )

    def _neighbour(self, names):
        return self.sch.get(self.rng.choice(names)) if names else None

    def _scope(self):
        return self.rng.choice(["global", "local", "local", *["shared"] * (self.target == "c")])

    def split(self):
        size = self.rng.choice([1, 2, 2, 3, 4, 4, 8])
        if self.rng.random() < 0.15:
            return self.take("split", self._loop(), [None, size], absolute=True)
        return self.take(
            "split",
            self._loop(),
            self.rng.choice([[None, size]] * 5 + [[size, None], [None, 2, size], [3, size]]),
        )

    def fuse(self):
        loops = self._loops()
        at = self.rng.randrange(max(len(loops) - 1, 1))
        self.take("fuse", *loops[at : at + self.rng.choice([2, 2, 3])])

    def reorder(self):
        loops = self._loops()
        self.take(
            "reorder", *self.rng.sample(loops, self.rng.randint(min(2, len(loops)), len(loops)))
        )

    def reschedule(self):
        """One order for all the blocks of a loop, in which their axes are matched by position."""
        rng, loop = self.rng, self._loop()
        blocks = list(find(self.sch.get(loop), Block))
        rank = max(len(block.axes) for block in blocks)
        order = list(range(rank)) if rng.random() < 0.5 else rng.sample(range(rank), rank)
        skews = [rng.choice([0, 0, 0, 1, 2, -1]) for _ in order]
        sizes = [rng.choice([None, None, 2, 3, 4]) for _ in order]
        statements_at, cut = rng.randint(0, rank), rng.choice([None, None, None, 1, 3])

        def time_of(number):
            def time(*axes):
                points = [axes[at] if at < len(axes) else 0 for at in order]
                points[1:] = [
                    x + skew * points[0] for x, skew in zip(points[1:], skews[1:], strict=True)
                ]
                tiles = [x // size for x, size in zip(points, sizes, strict=True) if size]
                sides = [points[-1] >= cut] if cut and axes else []
                return (*tiles, *points[:statements_at], number, *sides, *points[statements_at:])

            return time

        self.take("reschedule", {block.name: time_of(at) for at, block in enumerate(blocks)})

    def as_reduction(self):
        self.take("as_reduction", self._block(as_sum).name)

    def blocked_scan(self):
        block = self._block(lambda block: block.target.buffer in touched(reads(block)))
        self.take("blocked_scan", self._loops(block)[-1], self.rng.choice([2, 3, 4]))

    def privatize(self):
        block = self._producer()
        self.take("privatize", block.target.buffer, self._loop(block))

    def merge_branches(self):
        self.take("merge_branches", self._block(lambda block: block.when).name)

    def precompute(self):
        block = self._block()
        loops = self._loops(block)
        at, *inner = loops[self.rng.randrange(len(loops)) // 2 :]
        self.rng.shuffle(inner)
        chosen, is_whole = inner[: self.rng.randint(1, 2)], self.rng.random() < 0.5
        self.take("precompute", block.name, at, *chosen, whole_tiles=is_whole)

    def accumulate_at(self):
        block = self._block(lambda block: block.reducer and not block.over)
        loops = [self._loop(block) for _ in range(self.rng.choice([1, 1, 2]))]
        self.take("accumulate_at", block.name, *loops, whole_tiles=self.rng.random() < 0.5)

    def fold_storage(self):
        self.take("fold_storage", self._temporary(), self.rng.choice(FOLDS))

    def loop_partition(self):
        *outer, loop = self._loops()
        if outer and self.rng.random() < 0.4:
            by = self.rng.choice(outer)
            size = self.rng.choice([by, 3 - by, by // 2 * 2, by + outer[0] - 1])
            self.take("loop_partition", loop, self.rng.choice([[size, 1, None], [None, size]]))
            return
        self.take(
            "loop_partition",
            self._loop(),
            self.rng.choice([[1, None], [None, 1], [2], [1, None, 2], [2, 3]]),
        )

    def merge(self):
        blocks = self._blocks()
        first, second = (
            self._loops(block) for block in self.rng.sample(blocks * (1 + (len(blocks) < 2)), 2)
        )
        self.take(
            "merge",
            *next(
                ((a, b) for a, b in zip(first, second, strict=False) if a != b),
                (first[0], second[0]),
            ),
        )

    def fission(self):
        block = self._block(
            lambda block: any(
                len(self.sch.get(loop).body) > 1 for loop in self.sch.get_loops(block.name)
            )
        )
        self.take("fission", self._loop(block), block.name)

    def skew(self):
        loops = self._loops()
        outer, inner = sorted(self.rng.choices(range(len(loops)), k=2))
        self.take(
            "skew",
            loops[min(inner + (inner == outer), len(loops) - 1)],
            loops[outer],
            self.rng.choice([1, 1, 2, -1]),
        )

    def reverse(self):
        self.take("reverse", self._loop())

    def add_unit_loop(self):
        self.take("add_unit_loop", self.rng.choice([self._block().name, self._loop()]))

    def parallel(self):
        self.take("parallel", self._loop())

    def vectorize(self):
        self.take("vectorize", self.rng.choice([self._loop(), self._loops()[-1]]))

    def unroll(self):
        self.take("unroll", self._loop())

    def prefetch(self):
        block = self._block()
        self.take(
            "prefetch",
            self._loop(block),
            self.rng.choice([block.target, *reads(block)]).buffer,
            self.rng.randrange(3),
        )

    def bind(self):
        loop, axis = (
            self._loop(),
            self.rng.choice([*BOUND[:6], *BOUND[3:5], BOUND[0], BOUND[3], "warp"]),
        )
        if "block" not in axis and not isinstance(self.sch.get(loop).extent, int):
            loop = self.take("split", loop, [None, self.rng.choice([2, 3, 4, 32])])[1]
        self.take("bind", loop, axis)

    def cache_read(self, scope=None):
        block = self._block(reads)
        return self.take(
            "cache_read",
            block.name,
            self.rng.randrange(max(len({load.buffer for load in reads(block)}), 1)),
            scope or self._scope(),
        )

    def cache_write(self):
        self.take("cache_write", self._block().name, 0, self._scope())

    def compute_at(self, name=None):
        name = name or self._producer().name
        loop = self._loop(self._neighbour(self.sch.get_consumers(name)))
        self.take("compute_at", name, loop, self.rng.random() < 0.2)
        return name, loop

    def reverse_compute_at(self):
        name = self._consumer().name
        self.take(
            "reverse_compute_at",
            name,
            self._loop(self._neighbour(self.sch.get_producers(name))),
            self.rng.random() < 0.2,
        )

    def compute_inline(self):
        self.take("compute_inline", self._producer().name)

    def reverse_compute_inline(self):
        self.take("reverse_compute_inline", self._consumer().name)

    def decompose_reduction(self):
        block = self._block(lambda block: block.over)
        self.take("decompose_reduction", block.name, self._loop(block))

    def rfactor(self):
        loops = self._loops(self._block(lambda block: block.reducer))
        self.take("rfactor", self.rng.choice(loops[-2:]), self.rng.choice([0, -1]))

    def transform_layout(self):
        name = (
            self._temporary()
            if self.rng.random() < 0.7
            else self.rng.choice(list(self.sch.program.buffers))
        )
        if self.sch.program.buffers[name].shape:
            self.take(
                "transform_layout", name, self.rng.choice(LAYOUTS), self.rng.choice([None, 0])
            )

    def storage_align(self):
        self.take(
            "storage_align",
            self._producer().name,
            0,
            self.rng.choice([0, 0, 1]),
            self.rng.choice([2, 4, 8]),
            self.rng.randrange(2),
        )

    def swizzle(self):
        self.take("swizzle", self._temporary(), self.rng.choice([32, 64, 128]))

    def set_scope(self):
        self.take("set_scope", self._temporary(), self.rng.choice(["local", "shared"]))

    def set_dtype(self):
        """Few programs have a temporary of integers, so it may copy an operand first."""
        block = self._block(lambda block: any(load.dtype.is_integer for load in reads(block)))
        name = self._temporary()
        integers = [load.buffer for load in reads(block) if load.dtype.is_integer]
        if integers and not self.sch.program.is_temporary(name := self.rng.choice(integers)):
            name = self.take("cache_read", block.name, name).name
        self.take("set_dtype", name, self.rng.choice(["i16", "u16", "i32", "i64", "i64", "u64"]))

    def rolling_buffer(self):
        def is_stencil(block):
            loads = set(reads(block))
            return len(loads) > len({load.buffer for load in loads}) or any(
                " + " in str(load) for load in loads
            )

        block = self._block(is_stencil)
        buffer = max(
            [block.target, *reads(block)][::-1],
            key=lambda load: str(reads(block)).count(load.buffer) + (" + " in str(load)),
        ).buffer
        name = self.take("cache_read", block.name, buffer, "local").name
        self.take("compute_at", name, self._loop(block))
        self.take("rolling_buffer", name)

    def pad_einsum(self):
        block = self._block()
        return self.take(
            "pad_einsum", block.name, [self.rng.choice([1, 1, 2, 3, 4, 8]) for _ in block.axes]
        )

    def decompose_padding(self):
        stages = self.pad_einsum()
        block = self._neighbour(stages.reads) or self._block()
        self.take("decompose_padding", block.name, self._loop(block))

    def pad_for_divisibility(self):
        axes = [
            (name, at)
            for name, buffer in self.sch.program.buffers.items()
            for at in range(len(buffer.shape))
        ]
        keys = self.rng.sample(axes, min(len(axes), self.rng.choice([1, 1, 2])))
        self.take("pad_for_divisibility", {key: self.rng.choice([3, 4, 8]) for key in keys})

    def ensure_padding(self):
        if not any(buffer.real for buffer in self.sch.program.temporaries):
            self.pad_for_divisibility()
        padded = [buffer.name for buffer in self.sch.program.temporaries if buffer.real] or [
            self._temporary()
        ]
        self.take("ensure_padding", self.rng.choice(padded), self.rng.choice([0, 1, 5]))

    def reindex(self):
        block = self._block()
        sides = [
            [axis for axis in block.bindings if (axis in block.over) == is_reduced]
            for is_reduced in (False, True)
        ]
        self.take(
            "reindex",
            block.name,
            [self.rng.sample(side, self.rng.randint(0, len(side))) for side in sides],
        )

    def pipeline(self):
        """A copy to shared memory, perhaps by all threads together, perhaps ahead of its use."""
        name, loop = self.compute_at(self.cache_read("shared").name)
        if self.rng.random() < 0.6 and (own := self.sch.get_loops(name)[-1]) != loop:
            self.take(
                "bind",
                self.take("split", own, [None, self.rng.choice([2, 5, 32])])[1],
                self.rng.choice(BOUND[3:5]),
            )
        self.take("pipeline", loop, self.rng.choice([2, 2, 3]))

    def tensorize(self):
        name = self.cache_read().name
        _, pair = self.take("split", self._loops(self.sch.get(name))[-1], [None, 2])
        self.take(
            "tensorize",
            pair,
            f"pair_{self.target.partition(':')[0]}_{self.sch.get(name).target.dtype}",
        )

    def rewrite(self):
        """The printed program with an edit or two, or another schedule's program with or without
        one.
        """
        if self.rng.random() < 0.5:
            text, edits = str(self.sch.program), self.rng.choice([1, 1, 2])
        else:
            text, edits = str(self._sibling()), self.rng.choice([0, 0, 0, 1])
        for _ in range(edits):
            text = edited(text, self.rng)
        self.take("rewrite", text)

    def _sibling(self):
        """A program with other loops around the same blocks, scheduled from here or from the
        start.
        """
        other = Schedule(self.rng.choice([self.sch.program, self.original]))
        steps = Steps(
            other,
            self.rng,
            self.target,
            lambda name, *args, **keywords: getattr(other, name)(*args, **keywords),
        )
        for _ in range(self.rng.randint(1, 3)):
            with contextlib.suppress(tir.ScheduleError):
                getattr(steps, self.rng.choice(KEEPING_BLOCKS))()
        return other.program


KEEPING_BLOCKS = (
    "split split reorder reorder fuse skew reverse merge fission compute_at reverse_compute_at"
    " vectorize".split()
)
NAMES = [name for name in vars(Steps) if not name.startswith("_")]
COMMON = [
    "split",
    "split",
    "split",
    "reorder",
    "reorder",
    "compute_at",
    "reverse_compute_at",
    "vectorize",
    "pad_einsum",
    "fuse",
]
COMMON += ["rewrite"] * 3 + ["reschedule"] * 2


def step_names(target):
    return (
        NAMES
        + COMMON
        + (["bind"] * 16 + ["pipeline"] * 4 if target != "c" else ["vectorize", "parallel"])
    )
