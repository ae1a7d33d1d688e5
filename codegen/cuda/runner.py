"""Compiles a CUDA module for a card, and calls it."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tir.codegen.c.toolchain import compile_library
from tir.codegen.cuda import driver
from tir.codegen.cuda.arrays import DeviceArray, StreamLibrary, device_of, library_of
from tir.codegen.cuda.launcher import Launcher
from tir.codegen.cuda.loaded import Loaded
from tir.codegen.cuda.module import Module
from tir.codegen.cuda.nvrtc import HERE, compile_cubin
from tir.codegen.cuda.shortcut import NUMBERS, Plan, Shortcut
from tir.codegen.cuda.transfers import Transfers
from tir.codegen.runner import MOST_SHAPES_KEPT, Repeatable, Runner
from tir.errors import CallError
from tir.ir.program import Buffer, Program
from tir.running.arguments import Signature
from tir.running.arrays import Array
from tir.targets.machines import gpu
from tir.targets.target import Target


@dataclass(frozen=True)
class _Call:
    """The checked arguments of one call, by position."""

    loaded: Loaded
    transfers: Transfers
    on_card: dict[int, DeviceArray]
    on_host: dict[int, Array]  # all the others, outputs that were left out included
    sizes: dict[str, int]

    def bring(self, at: int, name: str, is_written: bool) -> int:
        """The address on the card of an array that the caller passed."""
        if at in self.on_card:
            return self.transfers.from_card(name, self.on_card[at], is_written)
        return self.transfers.from_host(self.on_host[at], is_needed=True, is_written=is_written)


class CardRunner(Runner):
    """With PyTorch or CuPy arrays on the card, a call only adds work to their current stream.

    With other arrays it waits for the result.
    """

    def __init__(self, program: Program, module: Module, target: Target | None = None) -> None:
        self.module, self.cubin = module, compile_cubin(module.device, module.architecture)
        path = compile_library(module.host, f"-I{HERE}")
        target = target or gpu(module.architecture)
        super().__init__(_RememberingSignature(program), target, module.device, path)
        self._loaded_by_device: dict[int, Loaded] = {}
        self.shortcut = self._shortcut = Shortcut()

    def __reduce__(self) -> tuple[Any, ...]:
        return CardRunner, (self.program, self.module, self.target)

    def call(self, args: Sequence[Any], given: Mapping[str, int], key: bytes | None) -> Any:
        with self._opened(args, given) as call:
            self.signature.tell_autograd(args)
            made = self._run(call, len(args))
        if not given and (plan := self._plan(call, args)):
            self._shortcut.remember(args, plan)
        results = []
        for at, output in made.items():
            if output is None:  # it came back to main memory, and becomes the inputs' kind of array
                output = self.signature.results(args, [*args, call.on_host[at]])
            results.append(output)
        return results[0] if len(results) == 1 else tuple(results) or None

    @contextlib.contextmanager
    def repeatable(self, args: Sequence[Any], given: Mapping[str, int]) -> Iterator[Repeatable]:
        """The arguments come to the card once, and nothing comes back."""
        with self._opened(args, given) as call:
            launcher, sizes = call.transfers.launcher, self.size_list(call.sizes)
            addresses, copies, may_batch = [], [], True
            for at, param in enumerate(self.program.params):
                if not isinstance(param, Buffer):
                    addresses.append(call.on_host[at].ctypes.data)
                    continue
                size = math.prod(self.signature.shape(param.name, call.sizes)) * param.dtype.bytes
                if param.name in self.signature.pure_outputs:
                    addresses.append(launcher.allocate(size))
                elif param.name not in self.signature.written:
                    addresses.append(call.bring(at, param.name, is_written=False))
                else:
                    original = call.bring(at, param.name, is_written=False)
                    addresses.append(launcher.allocate(size))
                    if size:
                        copies.append((addresses[-1], original, size))
                        # Floats that drift do not slow a card, but integers may be indices.
                        may_batch &= param.dtype.is_float
            scratch = call.transfers.scratch(self.scratch_to_allocate(sizes))

            def restore() -> None:
                for copy in copies:
                    driver.call("cuMemcpyDtoDAsync", *copy, launcher.stream)

            run = functools.partial(self._launch, call, addresses, sizes, scratch)
            yield Repeatable(call.sizes, run, launcher.wait, restore, may_batch, launcher.seconds)

    @contextlib.contextmanager
    def _opened(self, args: Sequence[Any], given: Mapping[str, int]) -> Iterator[_Call]:
        """Checks the arguments, and makes their card and their library's stream current."""
        device, positions = self._placed(args)
        loaded = self._loaded(device)
        like = args[positions[0]] if positions else None
        with driver.on_device(device), Launcher(library_of(like).stream(device)) as launcher:
            transfers, params = Transfers(launcher, like), self.program.params
            on_card = {at: transfers.view(params[at].name, args[at]) for at in positions}
            arrays, sizes = self._bound(args, on_card, given)
            yield _Call(loaded, transfers, on_card, arrays, sizes)

    def _placed(self, args: Sequence[Any]) -> tuple[int, list[int]]:
        """The card to run on, and the positions of the arguments that are on it."""
        params, devices = self.program.params, {}
        for at, (param, arg) in enumerate(zip(params, args, strict=False)):
            device = device_of(param.name, arg) if isinstance(param, Buffer) else None
            if device is not None:
                devices[at] = device
        if len(set(devices.values())) > 1:
            places = ", ".join(f"{params[at].name} on {device}" for at, device in devices.items())
            raise CallError(f"the arguments are on different cards: {places}")
        return next(iter(devices.values()), 0), list(devices)

    def _loaded(self, device: int) -> Loaded:
        """The module, on a card.

        A cubin runs only on its own generation of cards, so for another the source is compiled
        again.
        """
        if device not in self._loaded_by_device:
            module, cubin, card = self.module, self.cubin, driver.require_card(device)
            if not card.can_run(module.architecture):
                raise CallError(
                    f"this kernel is for {module.architecture} only,"
                    f" but the {card.name} is {card.architecture};"
                    ' schedule and build it for "cuda", or with `emulate=True`'
                )
            if card.architecture != module.architecture:
                cubin = compile_cubin(module.device, card.architecture)
            constants = [constant.data for constant in self.program.constants]
            loaded = Loaded(module, cubin.data, self.library, constants, device)
            self._loaded_by_device.setdefault(device, loaded)  # another thread may have been first
        return self._loaded_by_device[device]

    def _bound(
        self, args: Sequence[Any], on_card: Mapping[int, DeviceArray], given: Mapping[str, int]
    ) -> tuple[dict[int, Array], dict[str, int]]:
        """The arguments that are not on the card, by position; and the sizes."""
        try:
            arrays, sizes = self.signature.bind(_with_stand_ins(args, on_card), given)
        except CallError as error:
            # A debugger that printed a stand-in in the frames below would crash.
            raise error.with_traceback(None) from None
        return {at: array for at, array in enumerate(arrays) if at not in on_card}, sizes

    def _run(self, call: _Call, passed_count: int) -> dict[int, Any]:
        """The outputs left out, by position: an array on the card, or None for one in `on_host`."""
        transfers, sizes = call.transfers, self.size_list(call.sizes)
        addresses, made = [], {}
        for at, param in enumerate(self.program.params):
            if not isinstance(param, Buffer):
                address = call.on_host[at].ctypes.data
            elif at < passed_count:
                address = call.bring(at, param.name, param.name in self.signature.written)
            else:
                is_all_written = self.signature.pure_outputs[param.name]
                address, made[at] = transfers.output(param.name, call.on_host[at], is_all_written)
            addresses.append(address)
        scratch = transfers.scratch(self.scratch_to_allocate(sizes))
        self._launch(call, addresses, sizes, scratch)
        transfers.finish()
        return made

    def _launch(
        self, call: _Call, addresses: Sequence[int], sizes: Sequence[int], scratch: int
    ) -> None:
        if status := call.loaded.run(call.transfers.launcher.stream, addresses, sizes, scratch):
            raise self.failure(status)

    def _plan(self, call: _Call, args: Sequence[Any]) -> Plan | None:
        """How to repeat a call, if it needed no copy, no wait and no zeros."""
        library, like, params = call.transfers.library, call.transfers.like, self.program.params
        if call.transfers.must_wait or not isinstance(library, StreamLibrary):
            return None
        if not all(view.fits_kernels() for view in call.on_card.values()):
            return None
        left_out = range(len(args), len(params))
        if not all(self.signature.pure_outputs[params[at].name] for at in left_out):
            return None
        # An array in main memory would have made the call wait, so the others are scalars.
        numbers = [
            (at, NUMBERS.get((params[at].dtype, type(arg))))
            for at, arg in enumerate(args)
            if at not in call.on_card
        ]
        if not all(c_type for _, c_type in numbers):
            return None

        spans = {at: view.stand_in().nbytes for at, view in call.on_card.items()}
        written = [at for at in spans if params[at].name in self.signature.written]
        pairs = [
            (one, spans[one], other, spans[other])
            for one in written
            for other in spans
            if other != one
        ]
        outputs = [call.on_host[at] for at in left_out]
        allocators = [library.allocator(one.shape, one.dtype, like) for one in outputs]
        sizes = self.size_list(call.sizes)
        needed = self.scratch_to_allocate(sizes)
        scratch = library.allocator((needed,), np.dtype(np.uint8), like) if needed else None
        return Plan(call.loaded, library, sizes, numbers, written, pairs, allocators, scratch)


def _with_stand_ins(args: Sequence[Any], on_card: Mapping[int, DeviceArray]) -> list[Any]:
    return [on_card[at].stand_in() if at in on_card else arg for at, arg in enumerate(args)]


class _RememberingSignature(Signature):
    """Solving the sizes takes longer than a small kernel."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.solved: dict[str, dict[str, int]] = {}

    def solve(
        self, shapes: Mapping[str, tuple[int, ...]], given: Mapping[str, Any]
    ) -> dict[str, int]:
        key = repr((shapes, given))
        sizes = self.solved.get(key)
        if sizes is None:
            if len(self.solved) >= MOST_SHAPES_KEPT:
                self.solved.clear()
            sizes = self.solved[key] = super().solve(shapes, given)
        return sizes
