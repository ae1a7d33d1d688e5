"""The CUDA driver: checked calls, the cards that it sees, and their contexts."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tir.errors import CallError

CUDA_VERSION = 12000  # whose prototypes card.h has


@dataclass(frozen=True)
class Card:
    name: str
    architecture: str  # to build for
    multiprocessors: int

    def can_run(self, architecture: str) -> bool:
        """Source for an architecture that ends in "a" compiles for no other."""
        return architecture == self.architecture or not architecture.endswith("a")


@functools.cache
def api() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def call(name: str, *args: Any) -> Any:
    """The result of a function of the driver, if it has one."""
    status, *values = getattr(api(), name)(*args)
    if status:
        raise CallError(f"{name} failed with {status.name}")
    return values[0] if values else None


def address_of(name: str) -> int:
    """Of a function of the driver, for C to call."""
    flags = api().CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    address = call("cuGetProcAddress", name.encode(), CUDA_VERSION, int(flags))
    if not address:
        raise CallError(f"the driver has no {name}; kernels need one for CUDA 12 or later")
    return int(address)


def card(device: int = 0) -> Card | None:
    """None if there is no such GPU, or no kernel can run on it."""
    found = _probe(device)
    return found if isinstance(found, Card) else None


def why_no_card(device: int = 0) -> str | None:
    """None if there is one."""
    found = _probe(device)
    return found if isinstance(found, str) else None


def require_card(device: int) -> Card:
    found = _probe(device)
    if isinstance(found, str):
        raise CallError(
            f"there is no GPU to run this kernel on ({found});"
            " build it with `emulate=True` to run it on the CPU"
        )
    return found


def _attribute(device: int, name: str) -> int:
    attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", attribute, call("cuDeviceGet", device)))


@functools.cache
def _probe(device: int) -> Card | str:
    """The card, or why there is none."""
    try:
        call("cuInit", 0)
        padded_name = call("cuDeviceGetName", 256, call("cuDeviceGet", device))
        major = _attribute(device, "COMPUTE_CAPABILITY_MAJOR")
        minor = _attribute(device, "COMPUTE_CAPABILITY_MINOR")
        multiprocessors = _attribute(device, "MULTIPROCESSOR_COUNT")
    except ImportError:
        return "the extra [cuda] is not installed"
    except RuntimeError:
        return "NVIDIA's driver cannot be loaded"
    except CallError as error:
        return str(error)
    name = padded_name.partition(b"\0")[0].decode()
    if major < 8:
        return f"the {name} is sm_{major}{minor}, and kernels need sm_80 or later"
    architecture = "sm_90a" if (major, minor) == (9, 0) else f"sm_{major}{minor}"
    return Card(name, architecture, multiprocessors)


@functools.cache
def context(device: int) -> Any:
    """The primary one, which the array libraries use too."""
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device))


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    call("cuCtxPushCurrent", context(device))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


@functools.cache
def functions(device: int, cubin: bytes, names: tuple[str, ...]) -> dict[str, Any]:
    """A cubin's kernels, each allowed all the shared memory.

    They stay loaded, since a captured graph may still use them.
    """
    module = call("cuModuleLoadData", cubin)
    most = _attribute(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    shared_limit = api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    found = {name: call("cuModuleGetFunction", module, name.encode()) for name in names}
    for function in found.values():
        call("cuFuncSetAttribute", function, shared_limit, most)
    return found
