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

Space = Callable[[Schedule], object]


@dataclass(frozen=True)
class Job:
    text: str  # of the program; its loops' ids are unique only in the process that made them
    target: str
    sizes: Mapping[str, int]
    space: Space | None
    inputs: Mapping[str, Any]
    reference: Program | Callable[..., Any] | None
    intrinsics: Mapping[str, Intrinsic]  # those that the user has defined

    def pickled(self) -> bytes:
        """The user's functions travel whole, as a worker may be unable to import their modules, or
        would run a script again.
        """
        cloudpickle = library("cloudpickle", "tune")
        functions = [
            getattr(one, "func", one) for one in (self.space, self.reference, *self.inputs.values())
        ]
        names = {one.__module__ for one in functions if isinstance(one, FunctionType)} & set(
            sys.modules
        )
        modules = [
            sys.modules[name]
            for name in names - cloudpickle.list_registry_pickle_by_value()
            if name.partition(".")[0] not in ("tir", "numpy")
        ]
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


def library(name: str, extra: str) -> Any:
    """An optional library, imported at first use."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise TuningError(
            f"this needs the extra [{extra}] ({error}); install it with `pip install '.[{extra}]'`"
        ) from None
