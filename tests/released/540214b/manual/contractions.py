import numpy as np
import tir
from tir import f32
from tir.schedule import jit

a, b = np.ones((2, 7, 5), np.int8), np.ones((5, 9), np.int8)
assert (jit("bik,kj->bij", out_dtype=tir.i32)(a, b) == 5).all()

M, N, K = tir.sizes("M", "N", "K")
print(tir.einsum("ik,jk", tir.f16[M, K], tir.f16[N, K], out_dtype=f32))
print(tir.dot_general(f32[8, M, K], f32[K, 8], (([2], [0]), ([0], [1]))))

found = tir.contraction_dimensions(tir.einsum("bik,kcd->bicd", f32[2, M, K], f32[K, N, 3]), "Out")
assert (found.batch, found.left, found.right, found.contracting) == ((), ("b", "i"), ("c", "d"), ("k",))
assert (found.shape, found.collapsible) == ((2, M, N, 3), (("b", "i"), ("c", "d")))

from concurrent.futures import ThreadPoolExecutor

from tir.schedule import shard

sharded = shard(tir.einsum("ik,k->i", f32[3, 10], f32[10]), ("A", 1), 4)
print(sharded.program, sharded.combine, sep="\n")
with ThreadPoolExecutor() as executor:
    assert (sharded.run(executor, np.ones((3, 10), np.float32), np.ones(10, np.float32)) == 10).all()
