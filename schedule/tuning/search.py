"""Proposes the decisions to try.

The defaults come first. Then Optuna's guesses take turns with neighbours of the best so far. A
neighbour differs from a candidate in one choice.
"""

import math
import random
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tir.schedule.choices import Choice
from tir.schedule.trials import Trial, fastest_first
from tir.schedule.tuning.job import library
from tir.schedule.tuning.station import Outcome

# Optuna knows a value by its repr, and this is no value's. A choice's default may depend on
# earlier decisions, so it is an option of its own.
DEFAULT = "default"
WARM_UP = 8  # trials before Optuna has anything to go by
GUESSES = 4  # that Optuna may waste, in one turn, on what has been tried

Wanted = Mapping[str, Any]  # decisions, by the names of their choices


class _Done(NamedTuple):
    seconds: float  # inf after a failure
    outcome: Outcome
    neighbours: Iterator[Wanted]  # those not yet proposed


class Search:
    """A space is a function, so its choices come to light only as candidates are scheduled."""

    def __init__(self, earlier: Sequence[Trial], seed: int) -> None:
        self._optuna, self._random = library("optuna", "tune"), random.Random(seed)
        self._history = [(trial.decisions, trial.seconds or math.inf) for trial in earlier]
        self._earlier = {_key(trial.decisions) for trial in earlier}
        self._first: deque[Wanted] = deque(trial.decisions for trial in fastest_first(earlier)[:2])
        # These were tried in an earlier run, though perhaps in a space that has changed since.
        self._last: deque[Wanted] = deque()
        self._options: dict[str, dict[str, Any]] = {}  # each choice's other values, by their repr
        self._done: list[_Done] = []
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
        self._done.append(_Done(score, outcome, self._neighbours(outcome)))
        self._history.append((outcome.trial.decisions, score))
        if self._learn_options(outcome.met):  # a study's distributions cannot change
            self._study, self._guesses = None, {}
        elif guess := self._guesses.pop(_key(outcome.wanted), None):
            self._study.tell(guess, math.log(score))
        elif self._study:
            self._study.add_trial(self._finished(*self._history[-1]))

    def retry(self, wanted: Wanted) -> None:
        """Takes back decisions that were lost on their way."""
        self._asked.discard(_key(wanted))
        self._first.append(wanted)

    def _learn_options(self, met: Mapping[str, Choice]) -> bool:
        """Notes the values of these choices, and says whether any was new."""
        has_new = False
        for name, choice in met.items():
            options = self._options.setdefault(name, {})
            for value in choice.candidates:
                if repr(value) != repr(choice.default) and repr(value) not in options:
                    options[repr(value)] = value
                    has_new = True
        return has_new

    def _proposals(self) -> Iterator[Wanted]:
        """What to try next, best first. Some may have been tried.

        Whatever is untried differs at some first choice from something tried, so the neighbours
        reach all of a space.
        """
        yield {}
        while self._first and self._done:
            yield self._first.popleft()
        is_optunas_turn = len(self._history) >= WARM_UP and len(self._asked) % 2 == 1
        if is_optunas_turn and any(self._options.values()):
            yield from self._guess()
        for done in sorted(self._done, key=lambda done: done.seconds):
            for wanted in done.neighbours:
                if _key(wanted) in self._earlier:
                    self._last.append(wanted)
                else:
                    yield wanted
        while self._last:
            yield self._last.popleft()

    def _is_tried(self, wanted: Wanted) -> bool:
        if _key(wanted) in self._asked:
            return True
        return any(_leads_to(wanted, done.outcome) for done in self._done)

    def _neighbours(self, outcome: Outcome) -> Iterator[Wanted]:
        """The choices take turns, so that one with many candidates does not crowd out the rest."""
        changes = []
        for name, choice in outcome.met.items():
            shuffled = self._random.sample(choice.candidates, len(choice.candidates))
            for turn, value in enumerate(shuffled):
                changes.append((turn + self._random.random(), name, value))
        for _, name, value in sorted(changes, key=lambda change: change[0]):
            neighbour = dict(outcome.trial.decisions)
            neighbour.pop(name, None)
            if repr(value) != repr(outcome.met[name].default):
                neighbour[name] = value
            yield neighbour

    def _guess(self) -> Iterator[Wanted]:
        if self._study is None:
            self._study = self._new_study()
        for _ in range(GUESSES):
            guess = self._study.ask(self._distributions())
            wanted = {
                name: self._options[name][option]
                for name, option in guess.params.items()
                if option != DEFAULT
            }
            if self._is_tried(wanted) or _key(wanted) in self._earlier:
                self._study.tell(guess, state=self._optuna.trial.TrialState.FAIL)
            else:
                self._guesses[_key(wanted)] = guess
                yield wanted

    def _new_study(self) -> Any:
        """One that knows all trials so far."""
        optuna, seed = self._optuna, self._random.getrandbits(32)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # it would announce the study
        sampler = optuna.samplers.TPESampler(n_startup_trials=WARM_UP, seed=seed)
        study = optuna.create_study(sampler=sampler)
        optuna.logging.set_verbosity(verbosity)
        study.add_trials([self._finished(decisions, score) for decisions, score in self._history])
        return study

    def _distributions(self) -> dict[str, Any]:
        among = self._optuna.distributions.CategoricalDistribution
        return {
            name: among([DEFAULT, *options]) for name, options in self._options.items() if options
        }

    def _finished(self, decisions: Wanted, score: float) -> Any:
        """A trial in Optuna's form."""
        distributions = self._distributions()
        params = dict.fromkeys(distributions, DEFAULT)
        for name, value in decisions.items():
            if repr(value) in self._options.get(name, ()):
                params[name] = repr(value)
        create = self._optuna.trial.create_trial
        return create(params=params, distributions=distributions, value=math.log(score))


def _leads_to(wanted: Wanted, outcome: Outcome) -> bool:
    """Decisions that agree with a candidate's at every choice that it met give that candidate."""
    return bool(outcome.met) and all(
        repr(choice.given(wanted, name)) == repr(choice.given(outcome.wanted, name))
        for name, choice in outcome.met.items()
    )


def _key(wanted: Wanted) -> str:
    return repr(sorted(wanted.items()))
