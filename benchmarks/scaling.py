"""Two CPU ranks against one: a core each, and the same work per rank."""

import functools
import os
import sys

from benchmarks.cases import CASES, trainer
from benchmarks.measuring import report
from benchmarks.turns import Launch, take_turns

_SECONDS = 180
# A virtual core that has idled is slow at first. Short turns would charge that to the two ranks.
_TURN_SECONDS = 5


def main() -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    case, (first, second, *_) = CASES["cpu"], sorted(os.sched_getaffinity(0))
    # The cores of a shared machine can differ for minutes, so one rank is timed on each.
    alone = {"first core": [first], "second core": [second]}
    # Two runs that exchange nothing show what the machine itself loses with both cores busy.
    side_by_side = {f"{name}, side by side": own for name, own in alone.items()}
    cores = alone | side_by_side | {"two ranks": [first, second]}
    launches: dict[str, Launch] = {
        name: functools.partial(trainer, case, ranks=len(own), mixed_precision=False)
        for name, own in cores.items()
    }
    rates = {}
    for name, run in take_turns(launches, _SECONDS, cores, side_by_side, _TURN_SECONDS).items():
        if "failure" in run:
            sys.exit(run["failure"])
        rates[name] = round(run["laps_per_second"] * case.tokens_per_lap * len(cores[name]), 1)
    ideal = sum(rates[name] for name in alone)
    report(
        {
            "tokens_per_sec": rates,
            "efficiency": round(rates["two ranks"] / ideal, 3),
            "efficiency_side_by_side": round(sum(rates[name] for name in side_by_side) / ideal, 3),
        }
    )


if __name__ == "__main__":
    main()
