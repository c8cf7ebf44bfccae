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
    """Reads `"a:1,b:2"`, `{"a": 1}`, `[("a", 1)]` or `["a:1"]` as a list of pairs.

    `example` is shown in the error if an item is not a pair.
    """
    if isinstance(pairs, Mapping):
        return list(pairs.items())
    if isinstance(pairs, str):
        # Commas, semicolons and spaces separate pairs, but a space beside ":" or "+" does not.
        text = re.sub(r"\s*([:+])\s*", r"\1", pairs)
        pairs = re.findall(r"[^,;\s]+", text)
    parsed = []
    for item in pairs:
        pair = item.split(":") if isinstance(item, str) else item
        if not isinstance(pair, tuple | list) or len(pair) != 2 or "" in pair:
            raise UserError(f"cannot read {item!r}: write pairs such as {example}")
        parsed.append((pair[0], pair[1]))
    return parsed


class Dimension(NamedTuple):
    """An axis of a tensor. Operations match dimensions by name, and a layout splits them by name.

    Attributes:
        name: What the axis means, such as "batch". A name that starts with `_` is never split.
        size: Its whole length, however many devices share it.

    >>> mt.Dimension("heads", 12)
    heads=12
    """

    name: str
    size: int

    def __repr__(self) -> str:
        return f"{self.name}={self.size}"


DimensionLike = Dimension | str
Dimensions = DimensionLike | Iterable[DimensionLike]


class Shape:
    """An ordered list of dimensions with distinct names.

    It is made from text, a mapping, a `Dimension` or a list of them, and so is any argument that
    is a shape. `+` appends dimensions, `-` drops them, and `|` is the union.

    Attributes:
        dims: The dimensions, as a tuple.
        names: Their names.
        sizes: Their sizes, which are the shape of the array.

    >>> shape = mt.Shape("batch:8,length:128")
    >>> shape["length"], shape.sizes
    (length=128, (8, 128))
    >>> shape - "length" + "d_model:512"
    [batch=8, d_model=512]
    """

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
        """The number of entries, which is the product of the sizes."""
        return math.prod(self.sizes)

    def axis(self, dim: DimensionLike) -> int:
        """The index of a dimension, given by name or as a `Dimension` of the right size."""
        if dim not in self:
            raise UserError(f"there is no dimension {dim} in {self}")
        return self.names.index(name_of(dim))

    def select(self, dims: Dimensions) -> Shape:
        """These dimensions of the shape, in the order asked for."""
        return Shape([self[dim] for dim in _listed(dims)])

    def resolve(self, dims: ShapeLike) -> Shape:
        """`dims` as a shape, where a bare name stands for this shape's dimension of that name.

        >>> mt.Shape("a:2,b:3").resolve(["b", "c:4"])
        [b=3, c=4]
        """
        if isinstance(dims, Dimension) or not isinstance(dims, list | tuple):
            return Shape(dims)
        return Shape([self[dim] if _is_bare_name(dim) else dim for dim in dims])

    def replace(self, old: DimensionLike, *new: Dimension) -> Shape:
        """The shape with the `new` dimensions in the place of `old`."""
        axis = self.axis(old)
        return Shape([*self.dims[:axis], *new, *self.dims[axis + 1 :]])

    def resize(self, dim: DimensionLike, size: int) -> Shape:
        """The shape with another size for `dim`."""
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
    """The name of a dimension, which may be given as just that name."""
    return dim if isinstance(dim, str) else dim.name


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    """The shape of an elementwise result, which has every dimension of `shapes`.

    New dimensions go last, unless a shape has all the earlier ones in order. Then its order wins.

    >>> broadcast_shapes([Shape("b:3"), Shape("a:2")])
    [b=3, a=2]
    >>> broadcast_shapes([Shape("b:3"), Shape("a:2,b:3")])
    [a=2, b=3]
    """
    result = Shape()
    for shape in shapes:
        union = result | shape  # Also checks that the sizes agree.
        shared = tuple(dim for dim in shape if dim in result)
        result = shape if shared == result.dims else union
    return result


def _is_bare_name(dim: object) -> bool:
    return isinstance(dim, str) and ":" not in dim


def _listed(dims: Dimensions) -> Iterable[DimensionLike]:
    """One dimension as a list of one, and several as they are."""
    return [dims] if isinstance(dims, str | Dimension) else dims


def _checked_dimension(name: str, size: Any) -> Dimension:
    """A dimension from a parsed pair, whose size may still be text."""
    if isinstance(size, str) and size.isdecimal():
        size = int(size)
    if not isinstance(name, str) or not isinstance(size, numbers.Integral) or size < 1:
        raise UserError(f"a dimension needs a name and a size of at least 1, not {name}={size!r}")
    return Dimension(name, int(size))


def round_up(size: int, multiple: int) -> int:
    """The least multiple of `multiple` that is at least `size`."""
    return (size + multiple - 1) // multiple * multiple
