"""A module compiled for the card, and calling it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tir.codegen.benchmark import Trial
from tir.codegen.c.kernel import MOST_PLANS, NO_MEMORY, Kernel, words
from tir.codegen.c.toolchain import compile_library
from tir.codegen.cuda import driver
from tir.codegen.cuda.arrays import DeviceArray, device_of, library_of
from tir.codegen.cuda.launcher import Launcher, connect
from tir.codegen.cuda.module import Module
from tir.codegen.cuda.nvrtc import HERE, compile_cubin
from tir.codegen.cuda.transfers import Transfers
from tir.errors import CallError
from tir.ir.program import Buffer, Program
from tir.running.arguments import Array, Signature


class CudaKernel(Kernel):
    """With PyTorch or CuPy arrays on the card, a call only adds work to their current stream.

    With others it waits.
    """

    def __init__(self, program: Program, module: Module) -> None:
        self.module, self.cubin = module, compile_cubin(module.device, module.architecture)
        super().__init__(program)
        self._signature = _RememberingSignature(program)
        self._functions: dict[int, dict[str, Any]] = {}
        connect(self._library)

    def _compiled(self) -> tuple[str, Path]:
        return self.module.device, compile_library(self.module.host, f"-I{HERE}")

    def __call__(self, /, *args: Any, **sizes: int) -> Any:
        device, on_card = self._placed(args)
        card = driver.require_card(device)
        like = args[on_card[0]] if on_card else None
        with (
            driver.on_device(device),
            Launcher(self._loaded(device, card), library_of(like).stream(device)) as launcher,
        ):
            transfers = Transfers(launcher, like)
            views = {at: transfers.view(self.program.params[at].name, args[at]) for at in on_card}
            on_host, solved = self._bound(args, views, sizes)
            self._signature.tell_autograd(args)
            made = self._run(transfers, len(args), views, on_host, self._size_list(solved))
        results = [
            made[at] if made[at] is not None else self._wrapped(args, on_host[at]) for at in made
        ]
        return results[0] if len(results) == 1 else tuple(results) or None

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaKernel, (self.program, self.module)

    def _placed(self, args: Sequence[Any]) -> tuple[int, list[int]]:
        """The card to run on, and the positions of the arguments that are on it."""
        params = self.program.params
        found = {
            at: device_of(params[at].name, arg)
            for at, arg in enumerate(args[: len(params)])
            if isinstance(params[at], Buffer)
        }
        devices = {at: device for at, device in found.items() if device is not None}
        if len(set(devices.values())) > 1:
            places = ", ".join(f"{params[at].name} on {device}" for at, device in devices.items())
            raise CallError(f"the arguments are on different cards: {places}")
        return next(iter(devices.values()), 0), list(devices)

    def _loaded(self, device: int, card: driver.Card) -> dict[str, Any]:
        """A cubin runs only on its own generation of cards, so the source is compiled again for
        another.
        """
        if device not in self._functions:
            is_same = card.architecture == self.module.architecture
            if not is_same and self.module.architecture.endswith("a"):
                raise CallError(
                    f"this kernel is for {self.module.architecture} only, but the {card.name} is"
                    f' {card.architecture}; schedule and build it for "cuda", or with'
                    " `emulate=True`"
                )
            cubin = self.cubin if is_same else compile_cubin(self.module.device, card.architecture)
            self._functions[device] = driver.functions(device, cubin.data, self.module.kernels)
        return self._functions[device]

    def _bound(
        self, args: Sequence[Any], views: Mapping[int, DeviceArray], sizes: Mapping[str, int]
    ) -> tuple[dict[int, Array], dict[str, int]]:
        """The arguments that are not on the card, outputs left out included, by position; and the
        sizes.
        """
        try:
            arrays, solved = self._signature.bind(
                [views[at].stand_in() if at in views else arg for at, arg in enumerate(args)], sizes
            )
        except CallError as error:
            raise error.with_traceback(
                None
            ) from None  # a debugger that printed a stand-in in those frames would crash
        return {at: array for at, array in enumerate(arrays) if at not in views}, solved

    def _run(
        self,
        transfers: Transfers,
        given: int,
        views: Mapping[int, DeviceArray],
        on_host: Mapping[int, Array],
        sizes: list[int],
    ) -> dict[int, Any]:
        """The outputs left out, by position: each an array on the card, or None if it is in
        `on_host`.
        """
        signature, pointers, made = self._signature, [], {}
        for at, param in enumerate(self.program.params):
            is_written = param.name in signature.written
            if not isinstance(param, Buffer):
                address = on_host[at].ctypes.data
            elif at in views:
                address = transfers.from_card(param.name, views[at], is_written)
            elif at < given:
                address = transfers.from_host(on_host[at], is_needed=True, is_written=is_written)
            else:
                address, made[at] = transfers.output(
                    param.name, on_host[at], signature.pure_outputs[param.name]
                )
            pointers.append(address)
        self._launch(transfers.launcher, pointers, sizes, self._scratch(transfers, sizes))
        transfers.finish()
        return made

    def _scratch(self, transfers: Transfers, sizes: list[int]) -> int:
        if not (scratch_bytes := self._library.tir_scratch_bytes(words(sizes))) < 2**47:
            raise self._failure(NO_MEMORY)
        return transfers.scratch(int(scratch_bytes))

    def _launch(
        self, launcher: Launcher, pointers: Sequence[int], sizes: list[int], scratch: int
    ) -> None:
        if status := launcher.run(self._library, pointers, sizes, scratch):
            raise self._failure(status)

    @contextlib.contextmanager
    def _trial(self, args: Sequence[Any], given: Mapping[str, int]) -> Iterator[Trial]:
        """The arguments come to the card once, and nothing comes back."""
        signature, (device, on_card) = self._signature, self._placed(args)
        card = driver.require_card(device)
        like = args[on_card[0]] if on_card else None
        with (
            driver.on_device(device),
            Launcher(self._loaded(device, card), library_of(like).stream(device)) as launcher,
        ):
            transfers = Transfers(launcher, like)
            views = {at: transfers.view(self.program.params[at].name, args[at]) for at in on_card}
            on_host, solved = self._bound(args, views, given)
            sizes, pointers, copies, may_batch = self._size_list(solved), [], [], True
            for at, param in enumerate(self.program.params):
                if not isinstance(param, Buffer):
                    pointers.append(on_host[at].ctypes.data)
                    continue
                size = math.prod(signature.shape(param.name, solved)) * param.dtype.bytes
                if param.name in signature.pure_outputs:
                    pointers.append(launcher.allocate(size))
                    continue
                if at in views:
                    address = transfers.from_card(param.name, views[at], is_written=False)
                else:
                    address = transfers.from_host(on_host[at], is_needed=True, is_written=False)
                pointers.append(
                    launcher.allocate(size) if param.name in signature.written else address
                )
                if param.name in signature.written and size:
                    copies.append((pointers[-1], address, size))
                    may_batch &= (
                        param.dtype.is_float
                    )  # their drift does not slow a card, but integers may be indices
            scratch = self._scratch(transfers, sizes)

            def restore() -> None:
                for copy in copies:
                    driver.call("cuMemcpyDtoDAsync", *copy, launcher.stream)

            yield Trial(
                solved,
                lambda: self._launch(launcher, pointers, sizes, scratch),
                launcher.wait,
                restore,
                may_batch,
            )

    def _wrapped(self, args: Sequence[Any], output: Array) -> Any:
        """An output in main memory, as the inputs' kind of array."""
        return self._signature.results(args, [*args, output])


class _RememberingSignature(Signature):
    """Solving the sizes takes longer than a small kernel."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.solved: dict[str, dict[str, int]] = {}

    def solve(
        self, shapes: Mapping[str, tuple[int, ...]], given: Mapping[str, Any]
    ) -> dict[str, int]:
        if (sizes := self.solved.get(key := repr((shapes, given)))) is None:
            if len(self.solved) >= MOST_PLANS:
                self.solved.clear()
            sizes = self.solved[key] = super().solve(shapes, given)
        return sizes
