"""Whether the back end will take a nest, which a rule asks where a step cannot tell."""

from dataclasses import replace

from tir.analysis.limits import proof_budget
from tir.codegen.cuda.emit import emit
from tir.codegen.cuda.lower import lower
from tir.errors import BuildError, ScheduleError
from tir.ir.stmt import For
from tir.ir.traversal import find, size_names
from tir.ir.tree import holding, touched
from tir.schedule.handles import LoopHandle
from tir.schedule.schedule import Schedule
from tir.targets.target import Target


def require_buildable(sch: Schedule, gpu: Target, loop: LoopHandle) -> None:
    """Lowers a loop's nest, with just those others that decide how its temporaries are stored."""
    program = sch.program
    own = {name for name in touched(holding(program, loop.id)) if program.is_temporary(name)}
    body = holding(program, loop.id, *own)
    foreign = touched(body) - own
    as_params = [replace(one, scope="global") for one in program.temporaries if one.name in foreign]
    temporaries = tuple(one for one in program.temporaries if one.name in own)
    params = (*program.params, *as_params)
    part = replace(program, params=params, temporaries=temporaries, body=body)
    try:
        with proof_budget(BuildError, len(list(find(body, For)))):
            emit(lower(part, gpu.architecture), size_names(program.params), gpu.architecture)
    except BuildError as error:
        raise ScheduleError(str(error)) from None
