"""Random trees of layers."""

from hypothesis import strategies as st

from gpunn import nn
from gpunn.network.activations import ACTIVATIONS
from tests.nn.parts import GLU, Gate, WithNorm, softmax, softsign


def trees(most_width=40):
    """Lists of layers, of which some hold others."""
    widths = st.integers(1, most_width)
    activations = [*ACTIVATIONS, softsign, softmax]
    leaf = st.one_of(
        st.builds(nn.Dense, widths, st.booleans()),
        st.builds(nn.Activation, st.sampled_from(activations)),
        st.builds(nn.Fourier, widths.map(lambda width: width + width % 2), st.just(0.1)),
        st.builds(GLU, widths),
        st.sampled_from([nn.Dropout(0.2), nn.LayerNorm(), Gate(), WithNorm()]),
    )

    def residual(width, layers):
        return nn.Sequential(nn.Dense(width), nn.Residual(*layers, nn.Dense(width)))

    def containers(inner):
        some = st.lists(inner, min_size=1, max_size=3)
        return st.builds(nn.Sequential, some) | st.builds(residual, widths, some)

    first = st.sampled_from([[], [], [nn.Embedding([5], 3)], [nn.Embedding([5, 3], 17)]])
    others = st.lists(st.recursive(leaf, containers, max_leaves=4), min_size=2, max_size=4)
    return st.builds(list.__add__, first, others)
