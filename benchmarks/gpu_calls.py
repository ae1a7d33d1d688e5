"""What a call of a CUDA kernel costs the host, with a driver that does nothing. It needs no card.

PyTorch's tensors in main memory pass for tensors on a card. A real driver adds its own time.
"""

import ctypes
import timeit
from functools import partial
from typing import Any
from unittest import mock

import torch
from cuda.bindings import driver as bindings
from gpu_cases import ATTENTION, HALF_MATMUL, SOFTMAX, Case

from tir.codegen.c.toolchain import compile_library
from tir.codegen.cuda import driver

CALLS, ROUNDS = 10_000, 9


class IdleDriver:
    """It has one sm_90a card, and every call succeeds."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL(str(compile_library("int succeed(void) { return 0; }")))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("CU"):
            return getattr(bindings, name)
        answers = {
            "cuGetProcAddress": ctypes.cast(self.library.succeed, ctypes.c_void_p).value,
            "cuDeviceGetName": b"idle",
        }
        return lambda *args: (0, answers.get(name, 1))

    def cuDeviceGetAttribute(self, attribute: Any, device: int) -> tuple[int, int]:
        return 0, {"MAJOR": 9, "MINOR": 0}.get(attribute.name[-5:], 132)


def halves(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.float16)


def calls() -> dict[str, Any]:
    def built(text: str, *shape: int) -> Any:
        return Case("", text, shape).built("cuda")

    even, odd = built(HALF_MATMUL, 1024, 1024, 1024), built(HALF_MATMUL, 1023, 1023, 1023)
    attention = built(ATTENTION.format("j <= i"), 1, 4, 512, 512, 128)
    q, k, v, out = (halves(1, 4, 512, 128) for _ in range(4))
    keep = torch.ones(1, 512, dtype=bool)
    return {
        "softmax": partial(built(SOFTMAX, 64, 1024), *torch.empty(2, 64, 1024)),
        "matmul": partial(even, *(halves(1024, 1024) for _ in range(3))),
        "matmul that allocates its result": partial(even, *halves(2, 1024, 1024)),
        "matmul with temporaries": partial(odd, *(halves(1023, 1023) for _ in range(3))),
        "attention": partial(attention, q, k, v, keep, out),
    }


def report() -> None:
    for name, call in calls().items():
        call()
        seconds = min(timeit.repeat(call, number=CALLS, repeat=ROUNDS)) / CALLS
        print(f"{name}: {seconds * 1e6:.1f} µs")


def main() -> None:
    idle = IdleDriver()
    with (
        mock.patch.object(driver, "api", lambda: idle),
        mock.patch.object(torch.Tensor, "__dlpack_device__", lambda tensor: (2, 0)),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", int, create=True),
    ):
        report()


if __name__ == "__main__":
    main()
