"""The rule for contractions on a GPU: wgmma, mma.sync, or tiles in each thread's registers.

docs/tensor-cores.md describes the three.
"""

from tir.errors import ScheduleError
from tir.ir.stmt import Block
from tir.schedule.rules.cpu.products import normalise
from tir.schedule.rules.gpu.matrices import with_plain_result
from tir.schedule.rules.gpu.register_tiles import with_registers
from tir.schedule.rules.gpu.tensor_cores import factors_of, with_tensor_cores
from tir.schedule.rules.matmul import as_matmul
from tir.schedule.schedule import Schedule
from tir.targets.target import Target

FEW_ROWS = 4  # up to here, it is bound by memory, and is scheduled as any reduction


def schedule(sch: Schedule, gpu: Target, block: Block) -> None:
    written = sch.program
    normalise(sch, gpu, block)
    with_plain_result(sch, sch.get(block.name))
    if (matmul := as_matmul(sch, gpu, block.name)) is None:
        if sch.program is not written:
            raise ScheduleError(f"block {block.name} is no matmul, even in loops of its own")
        return
    if matmul.i.total <= FEW_ROWS:
        raise ScheduleError(f"with at most {FEW_ROWS} rows, a tile would share too little")

    factors = factors_of(sch.get(block.name))
    if factors and len(matmul.operands) == 2:
        with sch.attempt("tensor cores") as tried:
            with_tensor_cores(matmul, factors)
        if tried.refusal is None:
            return
    with sch.attempt("register tiles") as tried:
        with_registers(matmul)
    if tried.refusal:
        raise tried.refusal
