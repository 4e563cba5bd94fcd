"""Medians of contenders that take turns, and means over runs whose steps differ."""

import statistics
import time

_PAUSE_SECONDS = 0.15  # Thread pools spin for a while after their work, which would slow the next contender.
_MAX_CALLS = 2000
_SLOW_SECONDS = 1.0  # Such a call makes a whole turn, and gains nothing from a warm start.


def _seconds_per_call(run, calls):
    start = time.perf_counter()
    run(calls)
    return (time.perf_counter() - start) / calls


def take_turns(result, runs, rounds=7, turn_seconds=0.3):
    """Fills in `result.figures`. Each `run(n)` does the work `n` times, and returns when it has finished."""
    calls, samples = {}, {name: [] for name in runs}
    for name, run in runs.items():
        with result.attempt(name):
            if _seconds_per_call(run, 1) > _SLOW_SECONDS and _seconds_per_call(run, 1) > _SLOW_SECONDS:
                calls[name] = 1
            else:
                calls[name] = min(_MAX_CALLS, max(2, round(turn_seconds / _seconds_per_call(run, 2))))
    for _ in range(rounds):
        for name in list(calls):
            count = calls.pop(name)  # A contender that fails takes no more turns.
            time.sleep(_PAUSE_SECONDS)
            with result.attempt(name):
                if count > 1:
                    runs[name](1)  # Wakes its threads, and refills the caches.
                samples[name].append(_seconds_per_call(runs[name], count))
                calls[name] = count
    result.figures |= {name: statistics.median(samples[name]) for name in calls}


def time_each_step(half, whole, steps, count, max_seconds):
    """Fills in the mean time of a step over the second half of a run, and over all of it. Gives each one's answers.

    Each `step(i)` returns when it has finished. The first contender stops early if its steps after the first take
    `max_seconds`, and the others then take as many steps as it did.
    """
    answers, planned = {}, count
    for name, step in steps.items():
        time.sleep(_PAUSE_SECONDS)
        with half.attempt(name):
            values, times = [], [time.perf_counter()]
            for i in range(count):
                values.append(step(i))
                times.append(time.perf_counter())
                if not answers and i and times[-1] - times[1] > max_seconds:
                    break
            answers[name], count = values, len(values)
            half.figures[name] = (times[-1] - times[count // 2]) / (count - count // 2)
            whole.figures[name] = (times[-1] - times[0]) / count
    half.workload += f"; the second half of {count:,} steps" + (
        f", cut short of {planned:,}" if count < planned else ""
    )
    return answers
