"""The eager engine calls the step's functions on real arrays. It is the reference."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from gpunn.backend.device import CPU, Device, Host, to_host
from gpunn.engines.base import ABSENT, Block, Job, Meanwhile, Stacked, summed
from gpunn.interface import NORM_UNIT, SQUARED_NORM, Array, Arrays, Namespace, Rows

_FLUSH_EVERY = 64  # denormal numbers are set to 0 once in this many steps, on average
_EVALUATED_ELEMENTS = 2**18  # rows are evaluated in chunks whose widest array is this large


class EagerEngine:
    name = "eager"
    precision = "full"

    def __init__(self, job: Job, device: Device, threads: int | None = None) -> None:
        self.job = job
        self._device = device
        self._xp = device.xp
        self._dtype = job.dtype
        self._threads = threads
        self._positions = device.put(np.arange(job.batch, dtype=np.uint32)[:, None])
        self._variables: list[Arrays] = [{} for _ in range(job.members)]
        self._keys = np.zeros(job.members, np.uint32)  # of the step that `gradients` began
        self.write(job.parameters | job.state)

    @np.errstate(all="ignore")  # the loop reports divergence; NumPy's warnings would repeat it
    def run(
        self,
        block: Block,
        order: Host,
        rates: Host,
        keys: Host,
        starts: Host,
        meanwhile: Meanwhile = None,
    ) -> dict[str, Host]:
        step_rates = self._device.put(rates.astype(self._dtype).reshape(-1, 1, 1))
        totals: dict[str, list[Array]] = {}
        for member in range(len(order)):
            for step, rows in enumerate(self._batches(block, order[member], keys[member])):
                sums = self._gradients(member, rows)
                self._adjust(member, sums, step_rates[step], keys[member, step])
                for name in self.job.totals_among(sums):
                    totals.setdefault(name, []).append(sums[name])
        logs = {
            name: to_host(self._xp.concat(by_step)).reshape(keys.shape)
            for name, by_step in totals.items()
        }
        return summed(logs, starts)

    @np.errstate(all="ignore")
    def gradients(self, block: Block, order: Host, keys: Host) -> Stacked:
        self._keys = keys[:, 0]
        sums = [
            self._gradients(member, rows)
            for member in range(len(order))
            for rows in self._batches(block, order[member], keys[member])
        ]
        return _stack(sums, sums[0])

    @np.errstate(all="ignore")
    def adjust(self, sums: Stacked, rate: float) -> None:
        step_rate = self._device.put(np.full((1, 1), rate, self._dtype))
        for member in range(self.job.members):
            self._adjust(member, self._upload(sums, member), step_rate, self._keys[member])

    @np.errstate(all="ignore")
    def evaluate(self, block: Block, order: Host) -> dict[str, Host]:
        assert self.job.evaluate is not None
        widest = max(self.job.inputs, *(array.shape[2] for array in self.job.parameters.values()))
        size = max(self.job.batch, _EVALUATED_ELEMENTS // widest)
        totals: dict[str, Host] = defaultdict(lambda: np.zeros(len(order)))
        for member, member_order in enumerate(order):
            picked = self._device.put(member_order[member_order != ABSENT])
            for start in range(0, max(1, len(picked)), size):
                x, y, weight = self._take(block, picked[start : start + size])
                with self._device.limited_to(self._threads):
                    sums = self.job.evaluate(
                        self._variables[member], Rows(x, y, weight, None, None), self._xp
                    )
                on_host = to_host(self._xp.concat(list(sums.values())))
                for name, total in zip(sums, on_host):
                    totals[name][member] += total[0]
        return dict(totals)

    @np.errstate(all="ignore")
    def update(self, name: str, amounts: Host) -> None:
        on_device = self._device.put(amounts.astype(self._dtype).reshape(-1, 1, 1))
        for member, variables in enumerate(self._variables):
            variables |= self.job.updates[name](variables, on_device[member], self._xp)

    def read(self, names: Iterable[str]) -> Stacked:
        return _stack(self._variables, names)

    def write(self, values: Stacked) -> None:
        for member, variables in enumerate(self._variables):
            variables.update(self._upload(values, member))

    def _upload(self, values: Stacked, member: int) -> Arrays:
        return {
            name: self._device.put(array[member].astype(self._dtype))
            for name, array in values.items()
        }

    def _batches(self, block: Block, order: Host, keys: Host) -> Iterable[Rows]:
        counts = np.count_nonzero(order != ABSENT, axis=1).tolist()
        order = self._device.put(order)
        keys = self._device.put(keys)
        for step, count in enumerate(counts):
            x, y, weight = self._take(block, order[step, :count])
            yield Rows(x, y, weight, self._positions[:count], keys[None, step : step + 1])

    def _take(self, block: Block, rows: Array) -> Block:
        x = block.x[rows] if self.job.is_sparse else self._xp.take(block.x, rows, axis=0)
        y = self._xp.take(block.y, rows, axis=0)
        return Block(x, y, self._xp.take(block.weight, rows, axis=0))

    def _gradients(self, member: int, rows: Rows) -> Arrays:
        with self._device.limited_to(self._threads):
            sums = self.job.step.gradients(self._variables[member], rows, self._xp)
        # A user's function can widen the dtype, as where(c, 1.0, 0.1) does.
        dtype = rows.weight.dtype
        sums = {
            name: array if array.dtype == dtype else self._xp.astype(array, dtype)
            for name, array in sums.items()
        }
        if self.job.needs_norm:
            sums[SQUARED_NORM] = _squared_norm(map(sums.get, self.job.parameters), self._xp)
        return sums

    def _adjust(self, member: int, sums: Arrays, rate: Array, key: int) -> None:
        variables = self._variables[member]
        xp = self._xp
        changed = self.job.step.adjust(variables, sums, rate, xp)
        # State that decays ends in denormal numbers, which are very slow on x86. The step's key
        # says when to flush them, so a run that is resumed does it at the same steps.
        if self._device == CPU and key % _FLUSH_EVERY == 0:
            tiny = np.finfo(self._dtype).tiny
            changed = {name: xp.where(xp.abs(a) < tiny, 0.0, a) for name, a in changed.items()}
        variables |= changed


def _squared_norm(arrays: Iterable[Array], xp: Namespace) -> Array:
    return sum(xp.sum(xp.square(array * (1 / NORM_UNIT)), keepdims=True) for array in arrays)


def _stack(members: list[Arrays], names: Iterable[str]) -> Stacked:
    return {name: np.stack([to_host(arrays[name]) for arrays in members]) for name in names}
