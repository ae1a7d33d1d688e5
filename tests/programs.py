"""Programs that several test files schedule."""

SOFTMAX = """
def f(A: f32[M, N], B: f32[M, N]):
    Top = tir.alloc(f32[M])
    E = tir.alloc(f32[M, N])
    S = tir.alloc(f32[M])
    for i in range(M):
        Top[i] = tir.max(A[i, k] for k in range(N))
    for i, j in tir.grid(M, N):
        E[i, j] = tir.exp(A[i, j] - Top[i])
    for i in range(M):
        S[i] = tir.sum(E[i, k] for k in range(N))
    for i, j in tir.grid(M, N):
        B[i, j] = E[i, j] / S[i] * 64
"""
