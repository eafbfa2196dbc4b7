"""What a block does with a product while it is still in registers."""

from __future__ import annotations

from triton.experimental.gluon import language as gl

from .matmul_loop import columns, halves, rows
from .pipeline import INTEGERS, jit, store_through


@jit
def _beside(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.join(a, b).permute(0, 2, 1).reshape(64, 2 * a.shape[1])


@jit
def _pieces(x: gl.tensor, PIECE: gl.constexpr) -> tuple[gl.tensor, ...]:
    low, high = halves(x)
    a, b = halves(low)
    c, d = halves(high)
    return (
        gl.convert_layout(a, PIECE, assert_trivial=True),
        gl.convert_layout(b, PIECE, assert_trivial=True),
        gl.convert_layout(c, PIECE, assert_trivial=True),
        gl.convert_layout(d, PIECE, assert_trivial=True),
    )


@jit
def _rotate(a: gl.tensor, b: gl.tensor, table: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    cos, sin = gl.load(table).to(gl.float32), gl.load(table + 3 * a.shape[1]).to(gl.float32)
    return a * cos - b * sin, a * sin + b * cos


@jit
def _finish_head(head: gl.tensor, token: gl.tensor, column: gl.tensor, tokens: int, extras: gl.tuple) -> gl.tensor:
    """Norm and RoPE, unless the head belongs to V or to the gate."""
    weights, cos_sin, eps, part_width, parts, first_column = extras
    WIDTH: gl.constexpr = head.shape[1]
    HEAD: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 32])
    PIECE: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH // 8, 32])
    head = gl.convert_layout(head, HEAD, assert_trivial=True)
    part = (first_column + column) // part_width % parts
    if part < 2:
        weight = gl.load(weights + part * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, HEAD))[None, :])
        head *= gl.rsqrt(gl.sum(head * head, 1) / WIDTH + eps)[:, None]
        low, high = halves(head * weight.to(gl.float32))
        # The first three eighths of a head rotate with the next three. Cut in eighths, a pair sits in one thread.
        p0, p1, p2, p3 = _pieces(low, PIECE)
        p4, p5, p6, p7 = _pieces(high, PIECE)
        table = cos_sin + rows(token, tokens, PIECE)[:, None] * (6 * WIDTH // 8)
        table += gl.arange(0, WIDTH // 8, gl.SliceLayout(0, PIECE))[None, :]
        p0, p3 = _rotate(p0, p3, table)
        p1, p4 = _rotate(p1, p4, table + WIDTH // 8)
        p2, p5 = _rotate(p2, p5, table + WIDTH // 4)
        rotated = _beside(_beside(_beside(p0, p1), _beside(p2, p3)), _beside(_beside(p4, p5), _beside(p6, p7)))
        head = gl.convert_layout(rotated, HEAD, assert_trivial=True)
    return head


@jit
def wide_heads_epilogue(
    left: gl.tensor,
    right: gl.tensor,
    staging: gl.tensor,
    out: gl.tensor,
    token: gl.tensor,
    column: gl.tensor,
    tokens: int,
    extras: gl.tuple,
) -> None:
    for side in gl.static_range(2):
        start = column + side * 128
        store_through(staging, out, (token, start), _finish_head(right if side else left, token, start, tokens, extras))


@jit
def narrow_heads_epilogue(
    left: gl.tensor,
    right: gl.tensor,
    staging: gl.tensor,
    out: gl.tensor,
    token: gl.tensor,
    column: gl.tensor,
    tokens: int,
    extras: gl.tuple,
) -> None:
    for side in gl.static_range(2):
        start = column + side * 128
        a, b = halves(right if side else left)
        a, b = _finish_head(a, token, start, tokens, extras), _finish_head(b, token, start + 64, tokens, extras)
        store_through(staging, out, (token, start), gl.convert_layout(_beside(a, b), INTEGERS, assert_trivial=True))


@jit
def plain_epilogue(
    left: gl.tensor,
    right: gl.tensor,
    staging: gl.tensor,
    out: gl.tensor,
    token: gl.tensor,
    column: gl.tensor,
    tokens: int,
    extras: gl.tuple,
) -> None:
    store_through(staging, out, (token, column), left)
    store_through(staging, out, (token, column + 128), right)


@jit
def swiglu_epilogue(
    gate: gl.tensor,
    up: gl.tensor,
    staging: gl.tensor,
    out: gl.tensor,
    token: gl.tensor,
    column: gl.tensor,
    tokens: int,
    extras: gl.tuple,
) -> None:
    divisor = 1.0 + gl.exp2(gate * -1.4426950408889634)
    sigmoid = gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [divisor], gl.float32, True, 1)
    store_through(staging, out, (token, column), gate * sigmoid * up)


@jit
def gate_epilogue(
    update: gl.tensor, token: gl.tensor, column: gl.tensor, tokens: int, pairs: int, extras: gl.tuple
) -> gl.tensor:
    gates, index = extras
    starts = gl.load(index + rows(token, tokens, INTEGERS)) * (pairs * 256)
    return update * gl.load((gates + (starts + column))[:, None] + columns()).to(gl.float32)
