"""The reference for the kernel that stores a row of a loop's results."""

from parigrad.bounds.bounded import Bounded, ErrorModel
from parigrad.bounds.references import reference_of
from parigrad.ir.specs import Call


@reference_of("store_row", part_of="scan")
def _store_row(call: Call, model: ErrorModel, value: Bounded, row: Bounded) -> list[Bounded]:
    """Only the row that it writes."""
    return [value]
