"""Trials and winners in an SQLite file. docs/tuning.md gives the format."""

import json
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

from tir.errors import ScheduleError
from tir.ir.program import Program
from tir.schedule.schedule import Schedule
from tir.schedule.trace import Trace
from tir.schedule.trials import Task, Trial, TuningError

APPLICATION, VERSION = int.from_bytes(b"tirR"), 1
PATIENCE = 60  # seconds to wait for another writer
TABLES = (
    (
        "tasks (id INTEGER PRIMARY KEY, program TEXT NOT NULL, target TEXT NOT NULL, hardware TEXT"
        " NOT NULL, sizes TEXT NOT NULL, UNIQUE (program, target, hardware, sizes))"
    ),
    (
        "trials (id INTEGER PRIMARY KEY, task INTEGER NOT NULL REFERENCES tasks, status TEXT NOT"
        " NULL, decisions TEXT NOT NULL, seconds REAL, message TEXT NOT NULL, trace TEXT NOT NULL,"
        " digest TEXT NOT NULL, elapsed REAL NOT NULL)"
    ),
    "winners (id INTEGER PRIMARY KEY, task INTEGER NOT NULL REFERENCES tasks, trace TEXT NOT NULL)",
)
TASKS = (
    "SELECT id FROM tasks WHERE program = ?1 AND target = ?2 AND hardware = ?3 AND sizes ="
    " coalesce(?4, sizes)"
)
LATEST = f"SELECT max(id) FROM trials WHERE task IN ({TASKS}) GROUP BY trace"
NOT_FAILED = f"trace NOT IN (SELECT trace FROM trials WHERE id IN ({LATEST}) AND status != 'ok')"

RecordsPath = str | os.PathLike[str]


class Records:
    """Each method is one transaction on a connection of its own, so threads and processes can share
    a file.
    """

    def __init__(self, path: RecordsPath, create: bool = False) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TuningError(f'records is the path of a file, such as "tuning.db", not {path!r}')
        self.path = Path(path).expanduser().absolute()
        if not (self.path.parent if create else self.path).exists():
            missing = (
                "its folder does not exist"
                if create
                else "there is no such file; tune(..., records=...) makes it"
            )
            raise TuningError(f"the records {self.path} cannot be used: {missing}")
        with self._transaction(writes=create) as db:
            (application,), (version,), (tables,) = (
                db.execute(query).fetchone()
                for query in (
                    "PRAGMA application_id",
                    "PRAGMA user_version",
                    "SELECT count(*) FROM sqlite_master",
                )
            )
            # SQLite takes a file of one byte for an empty one.
            self._is_empty = not (application or version or tables or self.path.stat().st_size)
            if self._is_empty and create:
                for table in TABLES:
                    db.execute(f"CREATE TABLE {table}")
                db.execute(f"PRAGMA application_id = {APPLICATION}")
                db.execute(f"PRAGMA user_version = {VERSION}")
                self._is_empty = False
            elif not self._is_empty:
                if application != APPLICATION:
                    raise ValueError("the file is not one of tuning records")
                if version != VERSION:
                    raise ValueError(
                        f"they have version {version} of the format, and this release reads up to"
                        f" {VERSION}"
                    )
                if (
                    create
                    and (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok"
                ):
                    raise ValueError(f"the file is damaged ({verdict})")

    def add(self, task: Task, trial: Trial) -> None:
        self._insert("trials", task, {**asdict(trial), "decisions": json.dumps(trial.decisions)})

    def add_winner(self, task: Task, trace: str) -> None:
        self._insert("winners", task, {"trace": trace})

    def trials(self, task: Task) -> list[Trial]:
        columns = "status, decisions, seconds, message, trace, digest, elapsed"
        with self._transaction() as db:
            rows = db.execute(
                f"SELECT {columns} FROM trials WHERE task IN ({TASKS}) ORDER BY id", astuple(task)
            )
            return [
                Trial(status, json.loads(decisions, object_hook=_with_tuples), *rest)
                for status, decisions, *rest in rows
            ]

    def traces(self, task: Task) -> list[str]:
        """The best first: the latest winners, then the fastest trials, which are all that a killed
        tuning leaves.
        """
        queries = (
            f"SELECT trace FROM winners WHERE task IN ({TASKS}) AND {NOT_FAILED} ORDER BY id DESC",
            (
                f"SELECT trace FROM trials WHERE task IN ({TASKS}) AND status = 'ok' AND"
                f" {NOT_FAILED} ORDER BY task DESC, seconds"
            ),
        )
        with self._transaction() as db:
            return (
                []
                if self._is_empty
                else [trace for query in queries for (trace,) in db.execute(query, astuple(task))]
            )

    def _insert(self, table: str, task: Task, row: Mapping[str, Any]) -> None:
        with self._transaction(writes=True) as db:
            db.execute("INSERT OR IGNORE INTO tasks VALUES (NULL, ?, ?, ?, ?)", astuple(task))
            (number,) = db.execute(TASKS, astuple(task)).fetchone()
            db.execute(
                f"INSERT INTO {table} (task, {', '.join(row)}) VALUES (?{', ?' * len(row)})",
                (number, *row.values()),
            )

    @contextmanager
    def _transaction(self, writes: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=PATIENCE, isolation_level=None)) as db:
                db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield db
                db.execute("COMMIT")
        except (sqlite3.Error, ValueError) as error:
            raise TuningError(
                f"the records {self.path} cannot be used, and are left as they are: {error}"
            ) from None


def recorded_schedule(
    path: RecordsPath, program: Program, target: str, sizes: Mapping[str, int] | None = None
) -> Schedule | None:
    """The best that this hardware has seen, proved again. Traces that no longer fit are skipped."""
    for trace in Records(path).traces(Task.here(program, target, sizes)):
        with suppress(ScheduleError):
            Trace.from_json(trace).apply(sch := Schedule(program))
            return sch
    return None


def _with_tuples(decisions: dict[str, Any]) -> dict[str, Any]:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return {name: frozen(value) for name, value in decisions.items()}
