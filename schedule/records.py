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
from tir.targets.target import Target

APPLICATION, VERSION = int.from_bytes(b"tirR"), 1
PATIENCE = 60  # seconds to wait for another writer
TABLES = (
    """tasks (
        id INTEGER PRIMARY KEY, program TEXT NOT NULL, target TEXT NOT NULL, hardware TEXT NOT NULL,
        sizes TEXT NOT NULL, UNIQUE (program, target, hardware, sizes))""",
    """trials (
        id INTEGER PRIMARY KEY, task INTEGER NOT NULL REFERENCES tasks, status TEXT NOT NULL,
        decisions TEXT NOT NULL, seconds REAL, message TEXT NOT NULL, trace TEXT NOT NULL,
        digest TEXT NOT NULL, elapsed REAL NOT NULL)""",
    "winners (id INTEGER PRIMARY KEY, task INTEGER NOT NULL REFERENCES tasks, trace TEXT NOT NULL)",
)
# The parameters of these queries are the fields of a Task.
TASKS = """SELECT id FROM tasks
    WHERE program = ?1 AND target = ?2 AND hardware = ?3 AND sizes = coalesce(?4, sizes)"""
TRIALS = f"""SELECT status, decisions, seconds, message, trace, digest, elapsed FROM trials
    WHERE task IN ({TASKS}) ORDER BY id"""
LATEST = f"SELECT max(id) FROM trials WHERE task IN ({TASKS}) GROUP BY trace"
NOT_FAILED = f"trace NOT IN (SELECT trace FROM trials WHERE id IN ({LATEST}) AND status != 'ok')"
WINNERS = f"SELECT trace FROM winners WHERE task IN ({TASKS}) AND {NOT_FAILED} ORDER BY id DESC"
FASTEST = f"""SELECT trace FROM trials
    WHERE task IN ({TASKS}) AND status = 'ok' AND {NOT_FAILED} ORDER BY task DESC, seconds"""

RecordsPath = str | os.PathLike[str]


class Records:
    """A file of records.

    Each method is one transaction on its own connection, so threads and processes can share a file.
    """

    def __init__(self, path: RecordsPath, create: bool = False) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TuningError(f'records is the path of a file, such as "tuning.db", not {path!r}')
        self.path = Path(path).expanduser().absolute()
        unusable = f"the records {self.path} cannot be used"
        if create and not self.path.parent.exists():
            raise TuningError(f"{unusable}: its folder does not exist")
        if not create and not self.path.exists():
            raise TuningError(f"{unusable}: there is no such file; tune(..., records=...) makes it")
        with self._transaction(writes=create) as db:
            # SQLite takes a file of one byte for an empty one.
            self._is_empty = _is_blank(db) and not self.path.stat().st_size
            if not self._is_empty:
                _check_format(db, thoroughly=create)
            elif create:
                _create_tables(db)
                self._is_empty = False

    def add(self, task: Task, trial: Trial) -> None:
        self._insert("trials", task, {**asdict(trial), "decisions": json.dumps(trial.decisions)})

    def add_winner(self, task: Task, trace: str) -> None:
        self._insert("winners", task, {"trace": trace})

    def trials(self, task: Task) -> list[Trial]:
        with self._transaction() as db:
            return [
                Trial(status, json.loads(decisions, object_hook=_with_tuples), *rest)
                for status, decisions, *rest in db.execute(TRIALS, astuple(task))
            ]

    def traces(self, task: Task) -> list[str]:
        """The best first: the latest winners, and then the fastest trials.

        A tuning that was killed leaves trials, but no winner.
        """
        if self._is_empty:
            return []
        with self._transaction() as db:
            rows = [*db.execute(WINNERS, astuple(task)), *db.execute(FASTEST, astuple(task))]
        return [trace for (trace,) in rows]

    def _insert(self, table: str, task: Task, row: Mapping[str, Any]) -> None:
        with self._transaction(writes=True) as db:
            db.execute("INSERT OR IGNORE INTO tasks VALUES (NULL, ?, ?, ?, ?)", astuple(task))
            (task_id,) = db.execute(TASKS, astuple(task)).fetchone()
            row = {"task": task_id, **row}
            columns, places = ", ".join(row), ", ".join("?" for _ in row)
            db.execute(f"INSERT INTO {table} ({columns}) VALUES ({places})", tuple(row.values()))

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
    path: RecordsPath,
    program: Program,
    target: str | Target,
    sizes: Mapping[str, int] | None = None,
) -> Schedule | None:
    """The best that this hardware has seen, proved again. Traces that no longer fit are skipped."""
    for trace in Records(path).traces(Task.here(program, target, sizes)):
        sch = Schedule(program)
        with suppress(ScheduleError):
            Trace.from_json(trace).apply(sch)
            return sch
    return None


def _value(db: sqlite3.Connection, query: str) -> Any:
    return db.execute(query).fetchone()[0]


def _is_blank(db: sqlite3.Connection) -> bool:
    queries = "PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master"
    return not any(_value(db, query) for query in queries)


def _create_tables(db: sqlite3.Connection) -> None:
    for table in TABLES:
        db.execute(f"CREATE TABLE {table}")
    db.execute(f"PRAGMA application_id = {APPLICATION}")
    db.execute(f"PRAGMA user_version = {VERSION}")


def _check_format(db: sqlite3.Connection, thoroughly: bool) -> None:
    """Raises ValueError unless the file holds records that this release can read."""
    if _value(db, "PRAGMA application_id") != APPLICATION:
        raise ValueError("the file is not one of tuning records")
    version = _value(db, "PRAGMA user_version")
    if version != VERSION:
        raise ValueError(
            f"they have version {version} of the format, and this release reads up to {VERSION}"
        )
    if thoroughly:
        verdict = _value(db, "PRAGMA quick_check(1)")
        if verdict != "ok":
            raise ValueError(f"the file is damaged ({verdict})")


def _with_tuples(decisions: dict[str, Any]) -> dict[str, Any]:
    """JSON has turned the tuples among the decisions into lists."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return {name: frozen(value) for name, value in decisions.items()}
