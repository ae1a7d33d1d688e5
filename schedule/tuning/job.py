"""What workers are told of a tuning, and how it reaches them."""

import importlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from tir.ir.program import Program
from tir.schedule.schedule import Schedule
from tir.schedule.trials import TuningError
from tir.targets.intrinsic import Intrinsic
from tir.targets.target import Target

Space = Callable[[Schedule], object]


@dataclass(frozen=True)
class Job:
    """The arguments of `tune` that a worker needs."""

    text: str  # of the program; its loops' ids are unique only in the process that made them
    target: str | Target  # as the user gave it, so that "c" is each worker's own CPU
    sizes: Mapping[str, int]
    space: Space | None
    inputs: Mapping[str, Any]
    reference: Program | Callable[..., Any] | None
    intrinsics: Mapping[str, Intrinsic]  # those that the user has defined

    def pickled(self) -> bytes:
        """The user's functions are pickled whole.

        A worker may be unable to import their modules, or would run a script again by doing so.
        """
        cloudpickle = library("cloudpickle", "tune")
        names = self._user_modules() - cloudpickle.list_registry_pickle_by_value()
        modules = [sys.modules[name] for name in names]
        try:
            for module in modules:
                cloudpickle.register_pickle_by_value(module)
            return bytes(cloudpickle.dumps(self))
        except Exception as error:  # whatever the objects' own methods raise
            raise TuningError(
                "space, inputs and reference go to other processes, but hold something that"
                f" cannot: {error}"
            ) from None
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)

    def _user_modules(self) -> set[str]:
        """The names of the loaded modules that define the user's functions."""
        names = set()
        for value in (self.space, self.reference, *self.inputs.values()):
            function = getattr(value, "func", value)  # of a functools.partial
            if isinstance(function, FunctionType) and function.__module__ in sys.modules:
                names.add(function.__module__)
        return {name for name in names if name.partition(".")[0] not in ("tir", "numpy")}


def library(name: str, extra: str) -> Any:
    """An optional library, imported at first use."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise TuningError(
            f"this needs the extra [{extra}] ({error}); install it with `pip install '.[{extra}]'`"
        ) from None
