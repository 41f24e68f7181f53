"""Two CPU ranks against one: a core each, and the same work per rank."""

import functools
import os
import sys

from benchmarks.cases import CASES, trainer
from benchmarks.measuring import report
from benchmarks.turns import Launch, take_turns

_SECONDS = 90


def main() -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    case, (first, second, *_) = CASES["cpu"], sorted(os.sched_getaffinity(0))
    # The cores of a shared machine can differ for minutes, so one rank is timed on each.
    cores = {"first core": [first], "second core": [second], "two ranks": [first, second]}
    launches: dict[str, Launch] = {
        name: functools.partial(trainer, case, ranks=len(own), mixed_precision=False)
        for name, own in cores.items()
    }
    rates = {}
    for name, run in take_turns(launches, _SECONDS, cores).items():
        if "failure" in run:
            sys.exit(run["failure"])
        rates[name] = round(run["laps_per_second"] * case.tokens_per_lap * len(cores[name]), 1)
    efficiency = rates["two ranks"] / (rates["first core"] + rates["second core"])
    report({"tokens_per_sec": rates, "efficiency": round(efficiency, 3)})


if __name__ == "__main__":
    main()
