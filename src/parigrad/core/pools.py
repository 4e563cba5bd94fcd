"""Hands work to a pool of threads, at any point in a program's life."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

Result = TypeVar("Result")


def submit_or_run(pool: Executor, f: Callable[..., Result], *args: Any) -> Future[Result]:
    try:
        return pool.submit(f, *args)
    except RuntimeError:  # Pools take no work once the main thread has ended, as in a handler of `atexit`.
        done: Future[Result] = Future()
        done.set_result(f(*args))
        return done
