"""Several processes, or ranks, that an MPI launcher started, and the collectives among them."""

from typing import TYPE_CHECKING

from parigrad.core.errors import RankError
from parigrad.core.lazy import lazy_attributes

if TYPE_CHECKING:
    from parigrad.distributed import shards as shards
    from parigrad.distributed.collectives import all_gather, all_reduce, broadcast, reduce_scatter
    from parigrad.distributed.world import init, rank, world_size
else:
    __getattr__ = lazy_attributes(
        __name__,
        {
            "collectives": "all_gather all_reduce broadcast reduce_scatter",
            "shards": "",
            "world": "init rank world_size",
        },
    )

__all__ = ["RankError", "all_gather", "all_reduce", "broadcast", "init", "rank", "reduce_scatter", "world_size"]


def __dir__() -> list[str]:
    return __all__
