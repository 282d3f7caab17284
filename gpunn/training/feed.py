"""The rows for each call of an engine. A GPU's are made ready while it runs the call before."""

from typing import NamedTuple

from gpunn.backend.device import Host
from gpunn.engines.base import Block
from gpunn.training.order import RowOrder
from gpunn.training.source import Source


class Span(NamedTuple):
    """Several whole epochs, or the rest of one epoch from some step on."""

    first_epoch: int
    epochs: int
    first_step: int


class Feed:
    def __init__(self, order: RowOrder, source: Source, steps_per_call: int) -> None:
        self._order = order
        self._source = source
        self._steps_per_call = steps_per_call
        # Each of these holds one entry at most.
        self._dealt: dict[tuple[int, int], Host] = {}
        self._prefetched: dict[Span, tuple[Block, Host]] = {}

    def take(self, span: Span) -> tuple[Block, Host]:
        """A block, and the order of its rows for as much of `span` as fits in a call."""
        if span in self._prefetched:
            return self._prefetched.pop(span)
        epochs = span.first_epoch, span.epochs
        if epochs not in self._dealt:
            self._dealt.clear()
            self._dealt[epochs] = self._order.deal(*epochs)
        steps = slice(span.first_step, span.first_step + self._steps_per_call)
        return self._source.fetch(self._dealt[epochs][:, steps])

    def prefetch(self, span: Span) -> Host | None:
        """Have `take`'s answer ready, and return its order. None if the span is empty."""
        if not span.epochs:
            return None
        block, order = self.take(span)
        self._prefetched = {span: (block, order)}
        return order
