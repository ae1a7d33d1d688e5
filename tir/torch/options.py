"""The `options` of `torch.compile`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from tir.codegen import Target, as_target
from tir.errors import BuildError, unknown
from tir.schedule import Schedule
from tir.schedule.records import RecordsPath
from tir.torch.report import Report


@dataclass(frozen=True)
class Options:
    """docs/torch.md says what each means."""

    fallback: bool = True
    freeze: bool = False
    report: Report = field(default_factory=Report)
    schedules: Sequence[Schedule] = ()
    records: RecordsPath | None = None
    target: Target | str | None = None
    emulate: bool = False
    progress: bool = True

    def target_for(self, device_type: str) -> Target:
        return as_target(self.target or ("cuda" if device_type == "cuda" else "c"))


def checked_options(given: Mapping[str, Any]) -> Options:
    names = [one.name for one in fields(Options)]
    for name in given:
        if name not in names:
            raise BuildError(unknown("option", name, names))
    options = Options(**given)
    for name in ("fallback", "freeze", "emulate", "progress"):
        if not isinstance(getattr(options, name), bool):
            raise BuildError(f"the option {name} is True or False, not {given[name]!r}")
    if not isinstance(options.report, Report):
        raise BuildError(f"the option report is a tir.torch.Report, not {options.report!r}")
    is_list = isinstance(options.schedules, Sequence)
    if not is_list or not all(isinstance(one, Schedule) for one in options.schedules):
        raise BuildError("the option schedules is a list of Schedules, each of a group's program")
    return options
