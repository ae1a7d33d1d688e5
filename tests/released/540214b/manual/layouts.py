import numpy as np
import tir
from tir.codegen import build
from tir.schedule import Schedule

layout = tir.Layout.parse("{1,0:T(2,4)}")
assert layout == tir.Layout(major_to_minor=(0, 1), tiling=[(2, 4)])
assert (layout.size((3, 5)), layout.offset((3, 5), (1, 4))) == (32, 12)

weights = np.arange(15, dtype=np.float32).reshape(3, 5)
packed = layout.pack(weights, fill=0)
assert (layout.unpack(packed, (3, 5)) == weights).all()

sch = Schedule(tir.einsum("ik->i", tir.f32[3, 5]))
sch.transform_layout("A", layout)
assert (build(sch.program)(packed) == weights.sum(1)).all()
print(str(sch.program).splitlines()[0])
