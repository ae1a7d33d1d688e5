import tir
from tir import show
from tir.schedule import Schedule

sch = Schedule(
    tir.parse("""
def f(A: f32[N, N]):
    for i in range(1, N):
        for j in range(N - 1):
            A[i, j] = A[i - 1, j + 1]
""")
)
i, j = sch.get_loops("A")
before = sch.program
sch.vectorize(j)
show.diff(before, sch, context=1).print()

sch = Schedule(before)
try:
    sch.reorder(j, i)
except tir.ScheduleError as error:
    show.space(sch, refusal=error, N=4).print()

show.layout("{1,0:T(2,4)}", (3, 5)).print()
