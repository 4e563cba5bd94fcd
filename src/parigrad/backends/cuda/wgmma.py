"""The PTX for one product of `gpu.warpgroups`: a `wgmma` for each 16 steps of its depth."""

from parigrad.ir.gpu.warpgroups import PANEL, PATTERN_BYTES, WgmmaProduct

_STEP, _ELEMENT_BYTES = 16, 2
_UNIT = 16  # A descriptor counts bytes in sixteens.
_ROW_BYTES = PANEL * _ELEMENT_BYTES
# Its high word: the stride from eight rows to the next, and the mode that swizzles rows of 128 bytes.
_HIGH_WORD = PATTERN_BYTES // _UNIT | 1 << 30


def _descriptor(name: str, address: str, rows: int, k: int, runs_along_k: bool) -> str:
    """`address` is the tile's, in units. The low word also holds the stride between panels, if a step spans them."""
    panel_bytes = rows * _ROW_BYTES
    skipped = k // PANEL * panel_bytes + k % PANEL * _ELEMENT_BYTES if runs_along_k else k * _ROW_BYTES
    stride = 1 if runs_along_k else panel_bytes // _UNIT
    return f"add.u32 low, {address}, {skipped // _UNIT + (stride << 16)}; mov.b64 {name}, {{low, {_HIGH_WORD}}}"


def address_in_units(offset: str) -> str:
    return f"((u32)__cvta_generic_to_shared(scratch) & 0x3ffff) / {_UNIT} + ({offset}) / {_UNIT}"


def instructions(product: WgmmaProduct, kind: str, totals: int) -> str:
    """Its operands are a thread's totals, the right tile's address, and the left one's address or words."""
    results = ", ".join(f"%{number}" for number in range(totals))
    lines = ["{ .reg .b32 low; .reg .b64 a, b", "wgmma.fence.sync.aligned"]
    for step, k in enumerate(range(0, product.depth, _STEP)):
        lines.append(_descriptor("b", f"%{totals}", product.right_rows, k, product.transposed))
        if product.left is None:
            left, flips = f"{{{', '.join(f'%{totals + 1 + 4 * step + word}' for word in range(4))}}}", ""
        else:
            lines.append(_descriptor("a", f"%{totals + 1}", product.left_rows, k, True))
            left, flips = "a", "0, "
        lines.append(
            f"wgmma.mma_async.sync.aligned.m64n{2 * totals}k16.f32.{kind}.{kind} {{{results}}}, {left}, b, "
            f"{int(product.adds or k > 0)}, 1, 1, {flips}{int(not product.transposed)}"
        )
    return "; ".join([*lines, "wgmma.commit_group.sync.aligned; }"])
