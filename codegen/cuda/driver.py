"""The CUDA driver: checked calls, the cards that it sees, and their contexts."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tir.errors import CallError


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


def card(device: int = 0) -> Card | None:
    """None if there is no such GPU, or it is older than sm_80, or the driver or the extra `[cuda]`
    is missing.
    """
    return found if isinstance(found := _probe(device), Card) else None


def require_card(device: int) -> Card:
    if isinstance(found := _probe(device), str):
        raise CallError(
            f"there is no GPU to run this kernel on ({found}); build it with `emulate=True` to run"
            " it on the CPU"
        )
    return found


@functools.cache
def _probe(device: int) -> Card | str:
    """The card, or why there is none."""
    try:
        call("cuInit", 0)
        handle = call("cuDeviceGet", device)
        name = call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode()
        major, minor, multiprocessors = (
            call(
                "cuDeviceGetAttribute",
                getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{attribute}"),
                handle,
            )
            for attribute in (
                "COMPUTE_CAPABILITY_MAJOR",
                "COMPUTE_CAPABILITY_MINOR",
                "MULTIPROCESSOR_COUNT",
            )
        )
    except ImportError:
        return "the extra [cuda] is not installed"
    except RuntimeError:
        return "NVIDIA's driver cannot be loaded"
    except CallError as error:
        return str(error)
    if major < 8:
        return f"the {name} is sm_{major}{minor}, and kernels need sm_80 or later"
    return Card(
        name, "sm_90a" if (major, minor) == (9, 0) else f"sm_{major}{minor}", multiprocessors
    )


@functools.cache
def _primary_context(device: int) -> Any:
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device))


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    """Makes current the context that the array libraries use too."""
    call("cuCtxPushCurrent", _primary_context(device))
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
    attribute = api().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    most = call("cuDeviceGetAttribute", attribute, call("cuDeviceGet", device))
    found = {name: call("cuModuleGetFunction", module, name.encode()) for name in names}
    for function in found.values():
        call(
            "cuFuncSetAttribute",
            function,
            api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            most,
        )
    return found
