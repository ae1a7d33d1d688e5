import itertools
import math

from tir.schedule.choices import Choice, Decisions
from tir.schedule.trials import Trial
from tir.schedule.tuning.search import Search
from tir.schedule.tuning.session import winner
from tir.schedule.tuning.station import Outcome


def searched(space, earlier=(), most=1000):
    """What a space returns, a point and its cost, in the order in which the search asks; three are
    in flight at once.
    """
    search, points = Search(earlier, seed=0), []
    while len(points) < most and (
        batch := [wanted for _ in range(3) if (wanted := search.ask()) is not None]
    ):
        for wanted in batch:
            driver = Decisions(wanted)
            points.append(
                space(
                    lambda name, *values, driver=driver: driver.decide(
                        name, Choice(values, values[0])
                    )
                )
            )
            search.tell(Outcome(wanted, Trial("ok", driver.changed), driver.met), points[-1][1])
    return points


def test_it_starts_from_the_defaults_and_reaches_all_of_a_branching_space():
    def space(choose):
        if choose("form", "flat", "deep") == "flat":
            return ("flat", choose("size", 1, 2, 3)), 1.0
        size = choose("size", 10, 20, 30)
        return (
            "deep",
            size,
            choose("inner", (size, None), (None, size), True, 1),
        ), None if size == 20 else 2.0

    points = [repr(point) for point, _ in searched(space)]
    assert points[0] == "('flat', 1)"
    assert len(set(points)) == 3 + 3 * 4


def test_nothing_is_asked_twice_and_earlier_trials_come_last():
    earlier = [Trial("hung", {"a": 1}), Trial("ok", {"a": 2, "b": 3}, 0.5)]
    points = [
        point
        for point, _ in searched(
            lambda choose: ((choose("a", 0, 1, 2), choose("b", 0, 1, 2, 3)), 1.0), earlier
        )
    ]
    assert sorted(points) == list(itertools.product(range(3), range(4)))
    assert (points[:2], points[-1]) == ([(0, 0), (2, 3)], (1, 0))


def test_it_finds_the_best_of_a_space_too_large_to_try():
    def space(choose):
        point = [choose(name, *range(4)) for name in "abcdef"]
        return point, math.prod(1 + abs(value - 2) for value in point)

    assert min(cost for _, cost in searched(space, most=120)) == 1


def test_noise_does_not_replace_the_default():
    default, lucky = [1.0] * 15, [0.5, 1.2] * 7 + [0.5]
    assert (
        winner({"default": default, "lucky": lucky, "close": [0.99] * 15}, "default").trace
        == "default"
    )
    verdict = winner(
        {"default": default, "lucky": lucky, "good": [0.9] * 15, "better": [0.8] * 13 + [3, 3]},
        "default",
    )
    assert (verdict.trace, verdict.seconds, verdict.speedup) == ("better", 0.8, 1.25)
