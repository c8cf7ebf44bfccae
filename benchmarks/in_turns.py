"""Times the steps of some trainers in turns, each in a process of its own, with its peak memory."""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection

# It trains without end, and calls its argument before each step.
Trainer = Callable[[Callable[[], None]], None]


def _serve(train: Trainer, pipe: Connection) -> None:
    started = time.perf_counter()

    def before_a_step() -> None:
        nonlocal started
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        pipe.send((time.perf_counter() - started, peak))
        if not pipe.recv():
            sys.exit()
        started = time.perf_counter()

    train(before_a_step)


def compare(trainers: Mapping[str, Trainer], rounds: int = 5, warm_up: int = 1) -> None:
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, train in trainers.items():
        pipes[name], other_end = context.Pipe()
        context.Process(target=_serve, args=(train, other_end)).start()
        other_end.close()
        pipes[name].recv()

    def step(name: str) -> tuple[float, int]:
        time.sleep(0.25)  # For the last one's threads to stop spinning.
        pipes[name].send(True)
        return pipes[name].recv()

    results = [{name: step(name) for name in pipes} for _ in range(warm_up + rounds)][warm_up:]
    for name, pipe in pipes.items():
        pipe.send(False)
        seconds, peak = statistics.mean(x[name][0] for x in results), results[-1][name][1]
        print(f"{name:<24}{seconds:6.2f} s a step{peak / 1e9:7.2f} GB at the peak")
