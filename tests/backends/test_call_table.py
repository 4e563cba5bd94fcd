"""Generated code makes the calls of a table, with the sizes and addresses of each run."""

import ctypes

import pytest

from parigrad.backends.cuda.call_table import CallTable, CFunction, Given
from parigrad.core.sizes import variable


def test_all_arguments_arrive_and_a_launch_of_no_programs_is_left_out():
    calls, n = [], variable(0)
    note = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 16)(lambda *arguments: calls.append(arguments) or 0)
    function, table = CFunction(ctypes.cast(note, ctypes.c_void_p).value, pytest.fail), CallTable(given=2)
    block = table.block([Given(0, 4 * n), -n, 7])
    table.call(function, *range(13), n * n, Given(1, 8), block)
    table.call(function, n, unless_zero=n // 10)
    table.finish()
    for size, count in ((30, 2), (9, 1), (1 << 20, 2)):
        del calls[:]
        table.set((size,), [1 << 46, 512])
        table.run(0, 100)
        assert calls == [(*range(13), size * size, 520, block), (size, *[0] * 15)][:count]
        assert list((ctypes.c_int64 * 3).from_address(block)) == [(1 << 46) + 4 * size, -size, 7]
