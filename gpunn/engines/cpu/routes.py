"""Letting a product choose, each time that it runs, whether to skip an operand's zeros."""

import math

from gpunn.engines.cpu.bfloat16 import is_rounded
from gpunn.engines.cpu.builder import Function, Index, Target
from gpunn.engines.cpu.kernels import across_lanes
from gpunn.engines.cpu.packing import Operand
from gpunn.engines.cpu.skipping import MASK_BITS, panel_width
from gpunn.engines.cpu.values import KernelBody
from gpunn.engines.trace.ir import MOVES, Node, product_sizes

_MAKES_ZEROS = {"input", "maximum", "minimum", "cast", *MOVES}
_SAMPLED_VECTORS = 32
# A route is not worth compiling for fewer multiply-adds, or if it pays only below this density.
_LEAST_WORK, _LEAST_DENSITY = 2**22, 0.3
_LEAST_LINES = 48  # with fewer, packing the other operand takes longer than is saved
# In cycles, as measured on Zen 5.
_LATENCY, _MASK_OVERHEAD = 4, 50


def sides_to_skip(product: Node | None, target: Target) -> list[int]:
    """Of the left operand, 0, and the right, 1: those that may have enough zeros to skip."""
    if not (product and product.op == "matmul" and target.processor.is_x86):
        return []
    if product.args[0].kind == "sparse" or is_rounded(product, target):
        return []
    if math.prod(product_sizes(product)) < _LEAST_WORK:
        return []
    operands = Operand.both(product)
    # The right operand is a weight, unless the product sums over the batch.
    sides = [0, 1] if product.detail[0] else [0]
    return [
        side
        for side in sides
        if _may_have_zeros(operands[side].node)
        and operands[side].lines >= _LEAST_LINES
        and operands[side].node.shape[1] >= target.lanes
        and _break_even(product, side, target) >= _LEAST_DENSITY
    ]


def write_choice(body: KernelBody, dense: Function, skipping: dict[int, Function]) -> None:
    """Call the fastest route. All of a crew see the same sample, so they choose alike."""
    f, product, real = body.f, body.kernel.head, body.f.target.real
    assert product
    chosen, least = "-1", "1.0"
    for side in skipping:
        density = _sampled_density(body, product.args[side])
        times = body.math.divide(density, _break_even(product, side, f.target))
        time = f.get(f"extractelement {f.target.vector()} {times}, i32 0")
        is_faster = f.get(f"fcmp olt {real} {time}, {least}")
        chosen = f.get(f"select i1 {is_faster}, i64 {side}, i64 {chosen}")
        least = f.get(f"select i1 {is_faster}, {real} {time}, {real} {least}")
    for route, function in {-1: dense, **skipping}.items():
        with f.when(f.integer("icmp eq", chosen, route)):
            f.call(function, *(parameter.split()[1] for parameter in function.parameters))


def _may_have_zeros(node: Node) -> bool:
    """Many of them, at scattered places."""
    if node.op == "multiply":
        return any(_may_have_zeros(arg) for arg in node.args if arg.shape == node.shape)
    if node.op == "where":
        return any(_may_have_zeros(branch) for branch in node.args[1:])
    return node.op in _MAKES_ZEROS or (node.op == "constant" and node.detail == 0)


def _break_even(product: Node, side: int, target: Target) -> float:
    """The share of nonzero terms at which skipping takes as long as a dense product."""
    width, depth = panel_width(product, side, target), product_sizes(product)[2]
    # Two multiply-adds start in each cycle, and two loads. Here each needs a load of its own.
    dense, each_term = depth * width / 2, max(_LATENCY, (width + 1) / 2)
    overhead = -(-depth // MASK_BITS) * _MASK_OVERHEAD
    return (dense - overhead) / (depth * each_term)


def _sampled_density(body: KernelBody, operand: Node) -> str:
    """In every lane, from vectors that are spread over its rows and columns."""
    f, ops, (rows, columns) = body.f, body.math, operand.shape
    vectors = columns // f.target.lanes

    def count(sample: Index, total: str) -> list[str]:
        row = f.integer("udiv", f.integer("mul", sample, rows), _SAMPLED_VECTORS)
        vector = f.integer("urem", f.integer("mul", sample, 1_000_003), vectors)
        value = body.load(operand, Index(row), Index(f.integer("mul", vector, f.target.lanes)))
        return [ops.add(total, ops.select(ops.compare("une", value, 0), 1, 0))]

    (totals,) = f.loop(0, _SAMPLED_VECTORS, 1, count, ["zeroinitializer"])
    return ops.divide(across_lanes(f, totals, ops.add), _SAMPLED_VECTORS * f.target.lanes)
