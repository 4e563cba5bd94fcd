"""Rules for the rarer products, for distances, and for factorizations."""

from typing import Any

from parigrad.arrays import Array
from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten.derivatives import derivative_of, pulled_back
from parigrad.frontends.torch.aten.reductions import root
from parigrad.frontends.torch.aten.table import refuse, rule

_MAX_TRIANGULAR_ROWS = 512  # The work is some log(n) products of whole matrices.


@rule("addbmm.default")
def addbmm(x: Array, a: Array, b: Array, *, beta: Any = 1, alpha: Any = 1) -> Array:
    inner = b.shape[0] * b.shape[1]
    rows, columns = pg.swapaxes(a, 0, 1).reshape((a.shape[1], inner)), b.reshape((inner, b.shape[2]))
    return pg.addmm(x, rows, columns, alpha=alpha, beta=beta)


@rule("_trilinear.default")
def trilinear(a: Array, b: Array, c: Array, *options: Any) -> Array:
    """Each operand gets axes of one element at the given places, and their product is summed over some axes."""
    *expanded, summed = options[:4]
    count = a.ndim + len(expanded[0])
    kept = [[axis for axis in range(count) if axis not in [n % count for n in axes]] for axes in (*expanded, summed)]
    return pg.einsum(a, kept[0], b, kept[1], c, kept[2], kept[3])


@rule("_cdist_forward")
def cdist(a: Array, b: Array, p: float, compute_mode: int | None = None) -> Array:
    return pg.linalg.vector_norm(a[..., :, None, :] - b[..., None, :, :], axis=-1, ord=p)


@rule("_euclidean_dist")
def euclidean_dist(a: Array, b: Array) -> Array:
    """`cdist` takes this form for many rows."""
    return root((a * a).sum(-1)[..., :, None] + (b * b).sum(-1)[..., None, :] - 2 * (a @ b.mT))


@rule("_cdist_backward")
def cdist_backward(grad: Array, a: Array, b: Array, p: float, distances: Array) -> Array:
    return pulled_back(lambda a: cdist(a, b, p), grad, pg.broadcast_to(a, grad.shape[:-2] + a.shape[-2:]))[0]


@rule("_pdist_forward.default")
def pdist(x: Array, p: float = 2) -> Array:
    rows, columns = pg.triu_indices(x.shape[0], 1)
    return pg.linalg.vector_norm(x[rows] - x[columns], axis=-1, ord=p)


rule("_pdist_backward")(derivative_of("_pdist_forward", unused=1))


@rule("linalg_solve_triangular.default")
def solve_triangular(a: Array, b: Array, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Array:
    """Linear attention solves many small systems. Inverses of diagonal blocks give those of twice the size."""
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    if (rows := a.shape[-1]) > _MAX_TRIANGULAR_ROWS:
        raise refuse(f"a triangular system of more than {_MAX_TRIANGULAR_ROWS} rows")
    row, column = pg.indices((rows, rows), sparse=True)
    diagonal = pg.ones(a.shape[:-1], a.dtype) if unitriangular else pg.linalg.diagonal(a)
    others = pg.triu(a, k=1) if upper else pg.tril(a, k=-1)
    inverse, side = pg.where(row == column, 1 / diagonal[..., None], 0), 1
    with pg.autocast(None):
        while side < rows:
            corners = pg.where((row ^ column) // side == 1, others, 0)
            inverse, side = inverse - inverse @ corners @ inverse, 2 * side
        x = inverse @ b
        return x + inverse @ (b - others @ x - diagonal[..., None] * x)  # One round of iterative refinement.


# These run in LAPACK on the host. Only `from_torch` meets them: AOTAutograd turns them into ops that stay in PyTorch.
for _name in ("inv", "det", "slogdet"):
    rule(f"linalg_{_name}.default")(getattr(pg.linalg, _name))
rule("linalg_cholesky.default")(pg.linalg.cholesky)
rule("linalg_svdvals.default")(lambda x, driver=None: pg.linalg.svdvals(x))
rule("linalg_svd.default")(lambda x, full=True, driver=None: pg.linalg.svd(x, full_matrices=full))


@rule("linalg_solve.default")
def solve(a: Array, b: Array, *, left: bool = True) -> Array:
    if not left:
        return pg.linalg.solve(a.mT, b.mT).mT
    return pg.linalg.solve(a, b[..., None])[..., 0] if b.shape == a.shape[:-1] else pg.linalg.solve(a, b)
