import tir
from tir.codegen import validate
from tir.schedule import Schedule

row_max = tir.parse("""
def row_max(A: f32[M, K], S: f32[M]):
    for i in range(M):
        S[i] = tir.max(A[i, k] for k in range(K))
""")
sch = Schedule(row_max)
sch.pad_einsum("S", [1, 8])

report = validate(sch.program, row_max)
assert {sizes["K"] for sizes in report.sizes} >= {0, 1, 7, 8, 9}
validate(sch.program, lambda a: a.max(axis=1), sizes=[{"M": 3, "K": 20}])

gather = tir.parse("""
def gather(Table: f32[M], At: i32[N], Out: f32[N]):
    assert M > 0
    for i in range(N):
        Out[i] = Table[At[i]]
""")
validate(gather, lambda table, at: table[at], inputs={"At": lambda rng, shape, sizes: rng.integers(sizes["M"], size=shape)})

wrong = tir.parse(str(sch.program).replace("-tir.inf", "0"))
try:
    validate(wrong, row_max)
except tir.ValidationError as error:
    print(error)
else:
    raise AssertionError("the wrong fill went unnoticed")

from tir.schedule import auto_schedule


def test_row_max(target):
    sch = auto_schedule(row_max, target)
    target.validate(sch, row_max)
