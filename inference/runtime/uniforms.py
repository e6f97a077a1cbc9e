"""Named arrays of uniform variates, cut from one flat vector.

Each call of JAX's generator is slow to compile, so a program draws all its variates in one call. Two moves that read
the same variate would bias a sampler silently, so only `split_uniforms` slices the vector, according to a layout.

A layout is one of:

- a shape, as a plain tuple;
- a named tuple of layouts, which take consecutive slices in the order of the fields;
- `Repeated(count, layout)`, which adds a first axis of length `count` to each array of `layout`;
- None, which takes no variates.
"""

from dataclasses import dataclass
from math import prod
from typing import Any

from jax import lax, random
from jaxtyping import Array

from taskzoo.inference.runtime.random import wrap_key


@dataclass(frozen=True)
class Repeated:
    """`count` consecutive copies of `layout`."""

    count: int
    layout: Any


def count_uniforms(layout: Any) -> int:
    """Return the number of variates in `layout`."""
    if layout is None:
        return 0
    if isinstance(layout, Repeated):
        return layout.count * count_uniforms(layout.layout)
    return prod(layout) if type(layout) is tuple else sum(map(count_uniforms, layout))


def split_uniforms(flat: Array, layout: Any) -> Any:
    """Return `layout` with its shapes replaced by disjoint slices of the last axis of `flat`, which they must cover."""
    *batch_shape, length = flat.shape
    if length != count_uniforms(layout):
        raise ValueError(f"The layout has {count_uniforms(layout)} variates, but the vector has {length}.")
    if layout is None:
        return None
    if isinstance(layout, Repeated):
        return split_uniforms(flat.reshape(*batch_shape, layout.count, count_uniforms(layout.layout)), layout.layout)
    if type(layout) is tuple:
        return flat.reshape((*batch_shape, *layout))
    fields = []
    start = 0
    for field_layout in layout:
        stop = start + count_uniforms(field_layout)
        fields.append(split_uniforms(flat[..., start:stop], field_layout))
        start = stop
    return type(layout)(*fields)


def sample_uniforms(key_data: Array, layout: Any) -> Any:
    """Return `layout` filled with independent variates on (0, 1), from one call of the generator with `key_data`."""
    flat = random.uniform(wrap_key(key_data), (count_uniforms(layout),), minval=2.0**-53)
    return split_uniforms(lax.optimization_barrier(flat), layout)
