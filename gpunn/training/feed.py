"""The rows for each call of an engine. A GPU's are made ready while it runs the call before."""

from typing import NamedTuple

from gpunn.backend.device import Host
from gpunn.engines.base import Block
from gpunn.training.order import RowOrder
from gpunn.training.source import Source


class Span(NamedTuple):
    """Several whole epochs, or one from some step on."""

    first_epoch: int
    epochs: int
    first_step: int


class Feed:
    def __init__(self, order: RowOrder, source: Source, steps_per_call: int) -> None:
        self._order, self._source, self._steps_per_call = order, source, steps_per_call
        self._dealt: dict[tuple[int, int], Host] = {}  # of the epochs under way
        self._ahead: dict[Span, tuple[Block, Host]] = {}

    def take(self, span: Span) -> tuple[Block, Host]:
        """A block, and the order of its rows for as much of `span` as fits in a call."""
        if span in self._ahead:
            return self._ahead.pop(span)
        epochs, first = (span.first_epoch, span.epochs), span.first_step
        if epochs not in self._dealt:
            self._dealt.clear()
            self._dealt[epochs] = self._order.deal(*epochs)
        return self._source.fetch(self._dealt[epochs][:, first : first + self._steps_per_call])

    def prepare(self, span: Span) -> Host | None:
        if not span.epochs:
            return None
        self._ahead = {span: self.take(span)}
        return self._ahead[span][1]
