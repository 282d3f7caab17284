"""Letting a product choose, each time that it runs, whether to skip an operand's zeros."""

import math

from gpunn.engines.cpu.bfloat16 import is_rounded
from gpunn.engines.cpu.builder import Function, Index, Target
from gpunn.engines.cpu.kernels import across_lanes
from gpunn.engines.cpu.packing import Operand
from gpunn.engines.cpu.skipping import LEFT, MASK_BITS, RIGHT, panel_width
from gpunn.engines.cpu.values import KernelBody
from gpunn.engines.integers import ceil_div
from gpunn.engines.trace.ir import MOVES, Node, is_dense_product, product_sizes, transposes_left

_MAKES_ZEROS = {"input", "maximum", "minimum", "cast", *MOVES}
_DENSE = -1  # the route that skips neither side
_SAMPLED_VECTORS = 32
_SAMPLE_STRIDE = 1_000_003  # a prime, so the samples' columns are spread out at any width
_LEAST_WORK = 2**22  # with fewer multiply-adds, a second route is not worth compiling
_LEAST_DENSITY = 0.3  # nor is one that gains only on operands that are sparser than this
_LEAST_OUTER_SIZE = 48  # with fewer, packing the other operand takes longer than is saved
_LATENCY_CYCLES = 4  # of a multiply-add, on Zen 5
_MASK_CYCLES = 50  # making one mask and starting its loop, as measured on Zen 5


def sides_to_skip(product: Node | None, target: Target) -> list[int]:
    """List the sides of a product, LEFT or RIGHT, that may have enough zeros to skip."""
    if not (is_dense_product(product) and target.processor.is_x86):
        return []
    if is_rounded(product, target) or math.prod(product_sizes(product)) < _LEAST_WORK:
        return []
    operands = Operand.both(product)
    # The right operand is usually a parameter, unless the product sums over the batch.
    sides = [LEFT, RIGHT] if transposes_left(product) else [LEFT]
    return [
        side
        for side in sides
        if _may_have_zeros(operands[side].node)
        and operands[side].outer_size >= _LEAST_OUTER_SIZE
        and operands[side].node.shape[1] >= target.lanes
        and _break_even(product, side, target) >= _LEAST_DENSITY
    ]


def write_choice(body: KernelBody, dense: Function, skipping: dict[int, Function]) -> None:
    """Call the fastest route. All of a kernel's threads see one sample, so they choose alike."""
    f = body.f
    real = f.target.real
    product = body.kernel.head
    assert product
    chosen = str(_DENSE)
    least_time = "1.0"  # times are relative to the dense route's
    for side in skipping:
        density = _sampled_density(body, product.args[side])
        time = f.first_lane(body.math.divide(density, _break_even(product, side, f.target)))
        is_faster = f.assign(f"fcmp olt {real} {time}, {least_time}")
        chosen = f.select(is_faster, "i64", side, chosen)
        least_time = f.select(is_faster, real, time, least_time)
    for route, function in {_DENSE: dense, **skipping}.items():
        names = [parameter.split()[1] for parameter in function.parameters]
        with f.when(f.integer("icmp eq", chosen, route)):
            f.call(function, *names)


def _may_have_zeros(node: Node) -> bool:
    """Whether the operations that compute an array can leave many scattered zeros in it."""
    if node.op == "multiply":
        return any(_may_have_zeros(arg) for arg in node.args if arg.shape == node.shape)
    if node.op == "where":
        return any(_may_have_zeros(branch) for branch in node.args[1:])
    return node.op in _MAKES_ZEROS or (node.op == "constant" and node.detail == 0)


def _break_even(product: Node, side: int, target: Target) -> float:
    """Estimate the share of nonzeros at which skipping takes as long as a dense product."""
    width = panel_width(product, side, target)
    depth = product_sizes(product).depth
    # Two multiply-adds and two loads can start in each cycle. A dense tile is limited by the
    # former. When skipping, each multiply-add needs a load, and the factor needs one more.
    dense_cycles = depth * width / 2
    cycles_per_nonzero = max(_LATENCY_CYCLES, (width + 1) / 2)
    mask_cycles = ceil_div(depth, MASK_BITS) * _MASK_CYCLES
    return (dense_cycles - mask_cycles) / (depth * cycles_per_nonzero)


def _sampled_density(body: KernelBody, operand: Node) -> str:
    """Return, in every lane, the share of nonzeros in some vectors spread over the operand."""
    f = body.f
    ops = body.math
    rows, columns = operand.shape
    full_vectors = columns // f.target.lanes

    def count(sample: Index, total: str) -> list[str]:
        row = f.integer("udiv", f.integer("mul", sample, rows), _SAMPLED_VECTORS)
        vector = f.integer("urem", f.integer("mul", sample, _SAMPLE_STRIDE), full_vectors)
        value = body.load(operand, Index(row), Index(f.integer("mul", vector, f.target.lanes)))
        return [ops.add(total, ops.select(ops.compare("une", value, 0), 1, 0))]

    (totals,) = f.loop(0, _SAMPLED_VECTORS, 1, count, ["zeroinitializer"])
    return ops.divide(across_lanes(f, totals, ops.add), _SAMPLED_VECTORS * f.target.lanes)
