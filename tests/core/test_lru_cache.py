"""The cache that is bounded in bytes."""

import weakref

import numpy as np

from parigrad.core.cache import LruCache


def test_what_was_used_longest_ago_goes_first():
    cache = LruCache(max_bytes=30)
    for key in "abc":
        assert cache.put(key, key.upper(), 10) == key.upper()
    assert cache.get("a") == "A"
    cache.put("d", "D", 15)
    assert (cache.values(), cache.nbytes, len(cache)) == (["A", "D"], 25, 2)
    assert cache.get("b") is None and "c" not in cache


def test_the_newest_entry_stays_however_large():
    cache = LruCache(max_bytes=30)
    cache.put("small", 1, 10)
    cache.put("huge", 2, 1000)
    assert cache.values() == [2]
    cache.put("small", 1, 10)
    assert (cache.values(), cache.nbytes) == ([1], 10)


def test_replacing_popping_and_clearing_give_the_bytes_back():
    cache = LruCache(max_bytes=100)
    cache.put("a", 1, 10)
    cache.put("a", 2, 20)
    cache.put("b", 3, 30)
    assert (cache.get("a"), cache.nbytes) == (2, 50)
    assert (cache.pop("a"), cache.pop("a"), cache.nbytes) == (2, None, 30)
    cache.clear()
    assert (len(cache), cache.nbytes) == (0, 0)


def test_a_dropped_value_is_freed_at_once():
    cache = LruCache(max_bytes=10)
    dropped = weakref.ref(cache.put("a", np.zeros(1), 10))
    assert dropped() is not None
    cache.put("b", np.zeros(1), 10)
    assert dropped() is None
