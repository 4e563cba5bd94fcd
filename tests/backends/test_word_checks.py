import sys

import numpy as np

from parigrad.backends.cpu.word_checks import word_check


def test_a_word_check_stops_at_the_first_difference_and_holds_what_it_gives():
    words, thing = np.array([5, 6], np.uint64), object()
    at, count = words.ctypes.data, sys.getrefcount(thing)
    check = word_check([(at, 5), (at + 8, 6)], [id(thing)], words)
    held = check()
    is_given = held == (thing,)
    assert is_given and sys.getrefcount(thing) == count + 1
    del held
    words[1] = 7
    assert check() is None and sys.getrefcount(thing) == count
    assert word_check([(at, 4), (0, 0)], [], words)() is None
