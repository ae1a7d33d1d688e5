"""Proposes decisions: the defaults, then in turns Optuna's guess and a change of one choice in the
best so far.
"""

import math
import random
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tir.schedule.choices import Choice
from tir.schedule.trials import Trial
from tir.schedule.tuning.job import library
from tir.schedule.tuning.station import Outcome

# no value's repr. A default may follow earlier decisions, so it is an option of its own.
DEFAULT = "default"
WARM_UP = 8  # trials before Optuna has anything to go by
GUESSES = 4  # that it may waste on what has been tried

Wanted = Mapping[str, Any]


class Search:
    """A space is a function, so its choices come to light only as candidates are scheduled."""

    def __init__(self, earlier: Sequence[Trial], seed: int) -> None:
        self._optuna, self._random = library("optuna", "tune"), random.Random(seed)
        self._history = [(trial.decisions, trial.seconds or math.inf) for trial in earlier]
        self._earlier = {_key(trial.decisions) for trial in earlier}
        best = sorted(
            (trial for trial in earlier if trial.seconds), key=lambda trial: trial.seconds or 0
        )[:2]
        self._first: deque[Wanted] = deque(trial.decisions for trial in best)
        self._last: deque[Wanted] = (
            deque()
        )  # tried in an earlier run, though perhaps by a function that has changed since
        self._options: dict[str, dict[str, Any]] = {}  # of each choice, by repr
        self._done: list[tuple[float, Outcome, Iterator[Wanted]]] = []
        self._asked: set[str] = set()
        self._guesses: dict[str, Any] = {}  # Optuna's trials in flight
        self._study: Any = None

    def ask(self) -> Wanted | None:
        """None if all that is known of the space is tried or in flight."""
        for wanted in self._proposals():
            if not self._is_tried(wanted):
                self._asked.add(_key(wanted))
                return wanted
        return None

    def tell(self, outcome: Outcome, seconds: float | None) -> None:
        score = seconds or math.inf
        self._done.append((score, outcome, self._neighbours(outcome)))
        self._history.append((outcome.trial.decisions, score))
        before = sum(map(len, self._options.values()))
        for name, choice in outcome.met.items():
            others = {
                repr(value): value
                for value in choice.candidates
                if repr(value) != repr(choice.default)
            }
            self._options.setdefault(name, {}).update(others)
        if sum(map(len, self._options.values())) > before:  # a study's distributions cannot change
            self._study, self._guesses = None, {}
        elif guess := self._guesses.pop(_key(outcome.wanted), None):
            self._study.tell(guess, math.log(score))
        elif self._study:
            self._study.add_trial(self._finished(*self._history[-1]))

    def retry(self, wanted: Wanted) -> None:
        """Takes back decisions that were lost on their way."""
        self._asked.discard(_key(wanted))
        self._first.append(wanted)

    def _proposals(self) -> Iterator[Wanted]:
        """Whatever is untried differs at some first choice from something tried, so the neighbours
        reach all of a space.
        """
        yield {}
        while self._first and self._done:
            yield self._first.popleft()
        if len(self._history) >= WARM_UP and len(self._asked) % 2 and any(self._options.values()):
            yield from self._guess()
        for _, _, neighbours in sorted(self._done, key=lambda done: done[0]):
            for wanted in neighbours:
                if _key(wanted) in self._earlier:
                    self._last.append(wanted)
                else:
                    yield wanted
        while self._last:
            yield self._last.popleft()

    def _is_tried(self, wanted: Wanted) -> bool:
        """Decisions that agree at every choice that a candidate met lead to that candidate."""

        def agrees(name: str, choice: Choice, other: Wanted) -> bool:
            return repr(choice.given(wanted, name)) == repr(choice.given(other, name))

        return _key(wanted) in self._asked or any(
            done.met and all(agrees(name, choice, done.wanted) for name, choice in done.met.items())
            for _, done, _ in self._done
        )

    def _neighbours(self, outcome: Outcome) -> Iterator[Wanted]:
        """The choices take turns, so that one with many candidates does not crowd out the rest."""
        changes = [
            (turn + self._random.random(), name, value, repr(value) == repr(choice.default))
            for name, choice in outcome.met.items()
            for turn, value in enumerate(
                self._random.sample(choice.candidates, len(choice.candidates))
            )
        ]
        for _, name, value, is_default in sorted(changes, key=lambda change: change[0]):
            others = {other: one for other, one in outcome.trial.decisions.items() if other != name}
            yield others if is_default else {**others, name: value}

    def _guess(self) -> Iterator[Wanted]:
        optuna = self._optuna
        if self._study is None:
            verbosity = optuna.logging.get_verbosity()
            optuna.logging.set_verbosity(optuna.logging.WARNING)
            sampler = optuna.samplers.TPESampler(
                n_startup_trials=WARM_UP, seed=self._random.getrandbits(32)
            )
            self._study = optuna.create_study(sampler=sampler)
            optuna.logging.set_verbosity(verbosity)
            self._study.add_trials([self._finished(*pair) for pair in self._history])
        for _ in range(GUESSES):
            guess = self._study.ask(self._distributions())
            wanted = {
                name: self._options[name][option]
                for name, option in guess.params.items()
                if option != DEFAULT
            }
            if self._is_tried(wanted) or _key(wanted) in self._earlier:
                self._study.tell(guess, state=optuna.trial.TrialState.FAIL)
            else:
                self._guesses[_key(wanted)] = guess
                yield wanted

    def _distributions(self) -> dict[str, Any]:
        among = self._optuna.distributions.CategoricalDistribution
        return {
            name: among([DEFAULT, *options]) for name, options in self._options.items() if options
        }

    def _finished(self, decisions: Wanted, score: float) -> Any:
        distributions = self._distributions()
        spelled = {
            name: repr(value)
            for name, value in decisions.items()
            if repr(value) in self._options.get(name, ())
        }
        params = {name: spelled.get(name, DEFAULT) for name in distributions}
        return self._optuna.trial.create_trial(
            params=params, distributions=distributions, value=math.log(score)
        )


def _key(wanted: Wanted) -> str:
    return repr(sorted(wanted.items()))
