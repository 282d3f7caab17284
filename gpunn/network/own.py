"""A user's own layer, activation or loss, given the form of a built-in one.

A derivative that the user has not written is derived from the forward function.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from numpy.random import default_rng

from gpunn.errors import InputError, TraceError
from gpunn.interface import Array, Arrays, Namespace
from gpunn.network.activations import ACTIVATIONS, Activation
from gpunn.network.base import Declared, Layer, LayerError
from gpunn.network.dropout import Noise
from gpunn.network.losses import LOSSES, Loss
from gpunn.network.parameters import Parameter
from gpunn.network.tape import gradients_of
from gpunn.options import is_built_in, one_of


def name_of_part(part: Any) -> str:
    source = part.source if isinstance(part, Own) else part
    return (
        repr(source)
        if is_built_in(type(source))
        else getattr(source, "__name__", type(source).__name__)
    )


class Own:
    """It is equal to another that holds the very same object."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Own) and other.source is self.source

    def __hash__(self) -> int:
        return id(self.source)

    def __repr__(self) -> str:
        return name_of_part(self)

    @contextlib.contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except TraceError as error:
            raise TraceError(f"In {self}: {error}") from error

    def _derived(
        self, function: Callable[..., Array], arrays: list[Array], d_result: Array, xp: Namespace
    ) -> list[Array]:
        with self._named_in_errors():
            try:
                return gradients_of(function, arrays, d_result, xp)
            except (TypeError, AttributeError) as error:  # such as np.tanh(z) or z.clip(0)
                raise TraceError(
                    f"{error}. A derivative can be derived only from xp's functions and operators."
                ) from error


class OwnActivation(Own):
    def value(self, z: Array, xp: Namespace) -> Array:
        with self._named_in_errors():
            return getattr(self.source, "value", self.source)(z, xp)

    def backward(self, z: Array, a: Array, d_output: Array, xp: Namespace) -> Array:
        if hasattr(self.source, "slope"):
            with self._named_in_errors():
                return d_output * self.source.slope(z, a, xp)
        return self.derived_backward(z, d_output, xp)

    def derived_backward(self, z: Array, d_output: Array, xp: Namespace) -> Array:
        """Unlike a slope, this is right for a function that mixes columns, as softmax does."""
        return self._derived(getattr(self.source, "value", self.source), [z], d_output, xp)[0]


class OwnLoss(Own):
    def __init__(self, source: Any, link: str | None = None) -> None:
        super().__init__(source)
        self.link: Any = getattr(source, "link", link)  # None until the task is known

    def value(self, z: Array, y: Array, xp: Namespace) -> Array:
        with self._named_in_errors():
            losses = getattr(self.source, "value", self.source)(z, y, xp)
            return losses[:, None] if getattr(losses, "ndim", 0) == 1 else losses

    def slope(self, z: Array, y: Array, xp: Namespace) -> Array:
        if hasattr(self.source, "slope"):
            return self.source.slope(z, y, xp)
        return self.derived_slope(z, y, xp)

    def derived_slope(self, z: Array, y: Array, xp: Namespace) -> Array:
        function = getattr(self.source, "value", self.source)
        return self._derived(lambda z, xp: function(z, xp.constant(y), xp), [z], None, xp)[0]


class OwnLayer(Own, Layer):
    """The user's has `init` and `apply`, and may have a `backward` that gets x as what was saved.

    Or it has `forward` in place of `apply`, which also returns what to save.
    """

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self._declared: dict[int, Declared] = {}  # by the number of inputs

    def declare(self, inputs: int) -> Declared:
        if inputs not in self._declared:
            parameters, width = self.draw(inputs, default_rng(0))
            shapes = {name: getattr(array, "shape", ()) for name, array in parameters.items()}
            self._declared[inputs] = {name: Parameter(s) for name, s in shapes.items()}, width
        return self._declared[inputs]

    def draw(self, inputs: int, rng: Any) -> tuple[Arrays, int]:
        twin = copy.copy(self.source)
        try:
            drawn = twin.init(inputs, rng)
        except TypeError as error:
            raise LayerError(f"({self}) must take init(inputs, rng), but: {error}") from error
        before, after = (getattr(part, "__dict__", {}) for part in (self.source, twin))
        for name in (name for name, value in after.items() if value is not before.get(name)):
            raise LayerError(
                f"({self}) sets self.{name} in init, but one layer serves every model and width. "
                "Return arrays as parameters, read widths from x.shape, and set the rest in "
                "__init__."
            )
        match drawn:
            case (Mapping() as parameters, width) if hasattr(width, "__index__") and width > 0:
                return dict(parameters), int(width)
        raise LayerError(f"({self}) must return a dict of arrays and its output's width from init.")

    def forward(
        self, parameters: Arrays, x: Array, xp: Namespace, noise: Noise | None = None
    ) -> tuple[Array, Any]:
        with self._named_in_errors():
            output, saved = self._forward(self._as_declared(parameters, x, xp), x, xp)
        return output, (x, saved)

    def backward(
        self, parameters: Arrays, saved: Any, d_output: Array, xp: Namespace
    ) -> tuple[Array, Arrays]:
        x, own_saved = saved
        declared = self._as_declared(parameters, x, xp)
        if hasattr(self.source, "backward"):
            with self._named_in_errors():
                d_x, gradients = self.source.backward(declared, own_saved, d_output, xp)
        else:
            d_x, gradients = self.derived_backward(declared, x, d_output, xp)
        return d_x, {
            name: _shaped(gradients[name], parameters[name].shape, xp) for name in declared
        }

    def derived_backward(
        self, parameters: Arrays, x: Array, d_output: Array, xp: Namespace
    ) -> tuple[Array, Arrays]:
        def output(*arguments: Any) -> Array:
            x, *arrays, xp = arguments
            return self._forward(dict(zip(parameters, arrays)), x, xp)[0]

        d_x, *gradients = self._derived(output, [x, *parameters.values()], d_output, xp)
        return d_x, dict(zip(parameters, gradients))

    def _forward(self, parameters: Arrays, x: Array, xp: Namespace) -> tuple[Array, Any]:
        if hasattr(self.source, "apply"):
            return self.source.apply(parameters, x, xp), x
        output, saved = self.source.forward(parameters, x, xp)
        return output, saved

    def _as_declared(self, parameters: Arrays, x: Array, xp: Namespace) -> Arrays:
        """Engines hold a vector as a matrix, but the user's code gets the shapes that it made."""
        declared, _ = self.declare(x.shape[1])
        return {
            name: _shaped(parameters[name], parameter.shape, xp)
            for name, parameter in declared.items()
        }


def as_layer(given: Any) -> Layer:
    if isinstance(given, Layer):
        return given if is_built_in(type(given)) else _as_built_in(given)
    has_pass = hasattr(given, "apply") or hasattr(given, "forward")
    if has_pass and callable(getattr(given, "init", None)) and not isinstance(given, type):
        return OwnLayer(given)
    advice = "Use one of gpunn.nn's, or your own object with init and apply"
    if isinstance(given, type):
        advice = f"It is a class, so make one, as in {given.__name__}(...)"
    elif type(given).__module__.startswith("torch"):
        advice = "Convert PyTorch's with nn.from_torch"
    elif isinstance(given, list | tuple):
        advice = "Put several in nn.Sequential(...)"
    elif isinstance(given, str) or callable(given):
        advice = "If it is an activation, put it in nn.Activation(...)"
    raise InputError(f"{given!r} is not a layer. {advice}.")


def _as_built_in(given: Layer) -> Layer:
    """A subclass may fill a built-in layer in, but a file could not hold any other change."""
    kinds = type(given).__mro__
    base = next(filter(is_built_in, kinds))
    added = (name for kind in kinds[: kinds.index(base)] for name in vars(kind))
    for name in (name for name in added if not name.startswith("__") and hasattr(base, name)):
        raise InputError(
            f"{type(given).__name__} replaces {name} of gpunn's {base.__name__}. Write it as a "
            "class of your own, with init and apply."
        )
    plain: Layer = object.__new__(base)
    vars(plain).update(vars(given))
    return plain


def as_activation(given: Any) -> Activation | OwnActivation:
    built_in: Activation | None = _built_in("activation", given, ACTIVATIONS, "f(z, xp)")
    return built_in or OwnActivation(given)


def as_loss(given: Any) -> Loss:
    built_in: Loss | None = _built_in("loss", given, LOSSES, "f(output, y, xp)")
    return built_in or OwnLoss(given)


def _built_in(what: str, given: Any, table: Mapping[str, type], form: str) -> Any:
    """None for the user's own."""
    given = table[one_of(table)(what, given)] if isinstance(given, str) else given
    given = given() if isinstance(given, type) and given in table.values() else given
    if isinstance(given, type) or not (callable(given) or hasattr(given, "value")):
        raise InputError(
            f"{what} must be a name, a function {form}, or an object with value, not {given!r}."
        )
    return given if is_built_in(type(given)) else None  # one that is wrapped already counts too


def _shaped(array: Array, shape: tuple[int, ...], xp: Namespace) -> Array:
    return array if tuple(array.shape) == tuple(shape) else xp.reshape(array, tuple(shape))
