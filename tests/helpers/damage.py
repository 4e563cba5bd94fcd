"""What a failing disk or link does to a file."""

from op_table import FULL


def flipped_bits(whole):
    """The bytes with a bit of each flipped in turn: in a full run, every bit."""
    for place, byte in enumerate(whole):
        for bit in range(8) if FULL else [place % 8]:
            yield whole[:place] + bytes([byte ^ 1 << bit]) + whole[place + 1 :]
