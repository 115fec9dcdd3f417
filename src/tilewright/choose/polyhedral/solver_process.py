"""Runs isl's scheduler, as a script of its own so that it can be killed: nothing else stops it.

Reads a JSON request on standard input. Prints a line for each schedule that is as good as the last for its problem,
so that what was found before a time-out is not lost. It imports nothing of ours, to start quickly.
"""

import json
import signal
import sys
from typing import Any

import islpy as isl


def _merit(node: Any) -> int:
    """The sum of the squares of the nested bands' sizes: the more loops can be tiled together, the better."""
    own = node.band_n_member() ** 2 if node.get_type() == isl.schedule_node_type.band else 0
    return int(own + max((_merit(node.child(position)) for position in range(node.n_children())), default=0))


def main() -> None:
    request = json.load(sys.stdin)
    context = isl.DEFAULT_CONTEXT
    context.set_schedule_max_coefficient(8)
    context.set_schedule_max_constant_term(32)
    context.set_schedule_maximize_band_depth(1)
    context.set_schedule_outer_coincidence(request["parallelism"])
    if request["feautrier"]:
        context.set_schedule_algorithm(isl.schedule_algorithm.FEAUTRIER)
    if hasattr(signal, "setitimer"):
        # Left unhandled, this ends the process. It counts processor time, so a busy machine finds the same schedules.
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_VIRTUAL, request["seconds"])
    best = [-1] * len(request["problems"])
    for attempt in range(max(len(problem["attempts"]) for problem in request["problems"])):
        for number, problem in enumerate(request["problems"]):
            if best[number] >= problem["depth"] ** 2 or attempt >= len(problem["attempts"]):
                continue
            dependences = isl.UnionMap(problem["attempts"][attempt])
            constraints = isl.ScheduleConstraints.on_domain(isl.UnionSet(problem["domain"]))
            constraints = constraints.set_validity(dependences).set_proximity(dependences)
            if request["parallelism"]:
                constraints = constraints.set_coincidence(dependences)
            try:
                schedule = constraints.compute_schedule()
            except isl.Error:
                continue
            if (merit := _merit(schedule.get_root())) >= best[number]:
                best[number] = problem["depth"] ** 2 if request["parallelism"] or request["feautrier"] else merit
                print(json.dumps([number, str(schedule)]), flush=True)


if __name__ == "__main__":
    main()
