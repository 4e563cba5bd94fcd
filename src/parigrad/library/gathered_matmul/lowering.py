"""A gathered matmul runs in the matmul template, or as a reduction where a matmul would."""

from parigrad.core.dtypes import float32, float64, widened
from parigrad.graph.closed import Mapped
from parigrad.graph.op import Node, define_variant
from parigrad.graph.schema import MARK
from parigrad.library.gathered_matmul.op import GATHER_MM
from parigrad.library.impl import needs_order
from parigrad.library.lowering import Lowering, lowering_rule, ordered
from parigrad.library.matmul.lowering import LONGEST_PART, as_reduction, is_reduction
from parigrad.library.matmul.op import MATMUL
from parigrad.ops.indexing import TAKE

# A `gather_mm` that the matmul template runs.
GATHERED_MATMUL = define_variant("gathered_matmul", GATHER_MM, ordered=MARK)


@lowering_rule(GATHER_MM)
def _gather_mm(lowering: Lowering, node: Node, *inputs: Node) -> Mapped:
    (a, b, *_), target = inputs, lowering.target
    if a.dtype is float64 and not target.has_float64:  # On the host, a sum of products would store each of them.
        return lowering.inline(inputs, lambda a, b, left, right: MATMUL(TAKE(a, left, axis=0), TAKE(b, right, axis=0)))
    if needs_order(node) and a.size and b.size:
        return lowering.call(ordered(GATHERED_MATMUL, node, *inputs, **node.attrs), inputs)
    fits = target.gpu is None or (widened(a.dtype) is float32 and a.shape[-1] <= LONGEST_PART)
    if fits and not is_reduction(node, a, b, target):
        return lowering.call(GATHERED_MATMUL(*inputs, **node.attrs), inputs)
    return as_reduction(lowering, node, *inputs)
