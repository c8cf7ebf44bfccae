"""Named dimensions, and shapes made of them."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from meshtrain.language.errors import UserError

Pairs = str | Mapping[str, Any] | Iterable[Any]


def parse_pairs(pairs: Pairs, example: str) -> list[tuple[str, Any]]:
    """Reads `"a:1,b:2"`, `{"a": 1}`, `[("a", 1)]` or `["a:1"]` as a list of pairs."""
    if isinstance(pairs, Mapping):
        return list(pairs.items())
    if isinstance(pairs, str):
        pairs = re.findall(r"[^,;\s]+", re.sub(r"\s*([:+])\s*", r"\1", pairs))
    parsed = []
    for item in pairs:
        pair = item.split(":") if isinstance(item, str) else item
        if not isinstance(pair, tuple | list) or len(pair) != 2 or "" in pair:
            raise UserError(f"cannot read {item!r}: write pairs such as {example}")
        parsed.append((pair[0], pair[1]))
    return parsed


class Dimension(NamedTuple):
    name: str
    size: int

    def __repr__(self) -> str:
        return f"{self.name}={self.size}"


DimensionLike = Dimension | str
Dimensions = DimensionLike | Iterable[DimensionLike]


class Shape:
    """An ordered list of dimensions with distinct names: `Shape("batch:8,length:128")`."""

    __slots__ = ("dims", "names", "sizes")

    def __init__(self, dims: ShapeLike = ()) -> None:
        pairs = [dims] if isinstance(dims, Dimension) else parse_pairs(dims, "batch:8,length:128")
        self.dims = tuple(_checked_dimension(name, size) for name, size in pairs)
        self.names = tuple(dim.name for dim in self.dims)
        self.sizes = tuple(dim.size for dim in self.dims)
        if len(set(self.names)) < len(self.names):
            raise UserError(f"shape {self} uses a name twice; rename one of those dimensions")

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    def axis(self, dim: DimensionLike) -> int:
        if dim not in self:
            raise UserError(f"there is no dimension {dim} in {self}")
        return self.names.index(name_of(dim))

    def select(self, dims: Dimensions) -> Shape:
        """These dimensions of the shape, in the order asked for."""
        return Shape([self[dim] for dim in _listed(dims)])

    def resolve(self, dims: ShapeLike) -> Shape:
        """`dims` as a shape, where a bare name stands for this shape's dimension of that name."""
        if isinstance(dims, list | tuple) and not isinstance(dims, Dimension):
            dims = [self[dim] if isinstance(dim, str) and ":" not in dim else dim for dim in dims]
        return Shape(dims)

    def replace(self, old: DimensionLike, *new: Dimension) -> Shape:
        axis = self.axis(old)
        return Shape([*self.dims[:axis], *new, *self.dims[axis + 1 :]])

    def resize(self, dim: DimensionLike, size: int) -> Shape:
        return self.replace(dim, Dimension(name_of(dim), size))

    def __getitem__(self, key: int | DimensionLike) -> Dimension:
        return self.dims[key if isinstance(key, int) else self.axis(key)]

    def __contains__(self, dim: object) -> bool:
        return dim in (self.names if isinstance(dim, str) else self.dims)

    def __add__(self, other: ShapeLike) -> Shape:
        return Shape([*self, *Shape(other)])

    def __radd__(self, other: ShapeLike) -> Shape:
        return Shape(other) + self

    def __sub__(self, other: Dimensions) -> Shape:
        """The shape without these dimensions. Those that it lacks are passed over."""
        dropped = {name_of(dim) for dim in _listed(other)}
        return Shape([dim for dim in self if dim.name not in dropped])

    def __or__(self, other: Shape) -> Shape:
        """This shape, followed by the dimensions that only `other` has."""
        for dim in other:
            if dim.name in self and dim not in self:
                raise UserError(
                    f"{self} and {other} disagree on the size of {dim.name}; "
                    "dimensions are matched by name, so rename one or make the sizes equal"
                )
        return self + (other - self)

    def __iter__(self) -> Iterator[Dimension]:
        return iter(self.dims)

    def __len__(self) -> int:
        return len(self.dims)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shape) and self.dims == other.dims

    def __hash__(self) -> int:
        return hash(self.dims)

    def __repr__(self) -> str:
        return repr(list(self.dims))


ShapeLike = Shape | Dimension | Pairs


def name_of(dim: DimensionLike) -> str:
    return dim if isinstance(dim, str) else dim.name


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    """The shape of an elementwise result: the left order, unless the right one extends it."""
    result = Shape()
    for shape in shapes:
        union = result | shape
        extends_result = tuple(dim for dim in shape if dim in result) == result.dims
        result = shape if extends_result else union
    return result


def _listed(dims: Dimensions) -> Iterable[DimensionLike]:
    return [dims] if isinstance(dims, str | Dimension) else dims


def _checked_dimension(name: str, size: Any) -> Dimension:
    if isinstance(size, str) and size.isdecimal():
        size = int(size)
    if not isinstance(name, str) or not isinstance(size, numbers.Integral) or size < 1:
        raise UserError(f"a dimension needs a name and a size of at least 1, not {name}={size!r}")
    return Dimension(name, int(size))
