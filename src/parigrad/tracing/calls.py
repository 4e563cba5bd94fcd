"""Runs one call of a compiled or captured function on a cached trace whose guards pass."""

from typing import Any

from parigrad.arrays.array import Array
from parigrad.core.trees import flatten
from parigrad.runtime.index_checks import require_valid_indices
from parigrad.runtime.lock import lock
from parigrad.runtime.lost_writes import check_lost_writes
from parigrad.runtime.queues import settle_attributes, stop_loops
from parigrad.tracing.history import Variant
from parigrad.tracing.replay import OnLaunch, Replay


def run_first_match(
    variants: list[Variant], values: list[Any], on_launch: OnLaunch | None = None
) -> tuple[Any, Variant] | None:
    """The result of the first variant whose guards pass, and that variant, which goes to the front."""
    check_lost_writes()
    if variants and variants[0].replay.queue.in_flight:
        wait_for_turn(variants[0])
    with lock:
        counts: list[int] = []
        for variant in variants:
            if (arrays := variant.guards.resolve(values)) is not None:
                if variant.replay.is_split and not variant.replay.run_early_stages(arrays, counts):
                    continue
                if variant is not variants[0]:
                    variants[:] = [variant, *[other for other in variants if other is not variant]]
                variant.history.misses, replay = 0, variant.replay
                replay.was_replayed = True
                is_in_a_loop, result = replay.is_in_a_loop(arrays, is_first=False), launch(replay, arrays, on_launch)
                break
        else:
            return None
    finish_call(replay, result, is_in_a_loop)
    return result, variant


def wait_for_turn(variant: Variant) -> None:
    """Before the guards are checked, if work is in flight."""
    variant.replay.queue.wait_for_turn()
    if variant.guards.follows_arrays:
        settle_attributes()


def launch(replay: Replay, arrays: list[Array], on_launch: OnLaunch | None) -> Any:
    try:
        return replay.run(arrays, on_launch)
    except KeyboardInterrupt:  # It may have been put off until the work was launched.
        stop_loops()
        raise


def finish_call(replay: Replay, result: Any, is_in_a_loop: bool) -> None:
    if (queue := replay.queue).in_flight and (queue.backend.runs_on_host or replay.must_be_awaited):
        queue.drain()  # So that Ctrl-C meets the call that is running, with no others queued behind it.
    if is_in_a_loop:  # Raised any later, a bad index would have cost the caller the weights that it passed.
        require_valid_indices([leaf._node for leaf in flatten(result)[0] if isinstance(leaf, Array)])
