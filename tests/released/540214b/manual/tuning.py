import numpy as np

import tir
from tir import f32
from tir.codegen import build
from tir.schedule import auto_schedule, jit, tune

transpose = tir.einsum("ij->ji", f32[300, 500])
sch = tune(transpose, "c", seconds=60, trials=2, records="tuning.db")  # leave out `trials` to use the whole minute
kernel = build(sch.program)

def tiles(sch):
    j, i = sch.get_loops("Out")
    jo, ji = sch.split(j, [None, sch.sample_tile(j, least=4, default=16)])
    io, ii = sch.split(i, [None, sch.sample_tile(i, multiple=8, default=16)])
    sch.reorder(jo, io, ji, ii)
    if sch.sample_categorical([True, False], name="vectors"):
        sch.vectorize(ii)


sch = tune(transpose, space=tiles, trials=2, progress=False)
print(list(sch.trace.decisions), [trial.status for trial in sch.trials])

sch = auto_schedule(transpose, "c", records="tuning.db")
fast = jit("ij->ji", records="tuning.db")
assert fast(np.ones((300, 500), np.float32)).shape == (500, 300)
