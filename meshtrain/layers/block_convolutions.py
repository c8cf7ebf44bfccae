"""Mesh TensorFlow's convolutions of an image that is cut into blocks.

There, a layout splits an image by splitting a dimension that counts its blocks. These layers serve
models that were written so. A new model can use `conv2d`, and split the spatial dimension itself.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor, UserError
from meshtrain.language.operations.convolution import Padding
from meshtrain.language.shapes import DimensionLike
from meshtrain.layers.convolutions import Sizes, convolve, per_dimension, spatial_dims


def conv2d_with_blocks(
    x: Tensor,
    output_dim: Dimension,
    filter_size: Sizes = 3,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    *,
    d_blocks_dim: DimensionLike | None = None,
    h_blocks_dim: DimensionLike | None = None,
    w_blocks_dim: DimensionLike | None = None,
    **options: Any,
) -> Tensor:
    """`conv2d` of an image that is cut into blocks. The output is cut in the same way.

    With any blocks, the padding must be "SAME", and half the filter's width is padded at each end.

    Args:
        d_blocks_dim: Has no effect in two dimensions.
        h_blocks_dim: The dimension of `x` that counts the blocks along the height, if any.
        w_blocks_dim: The same for the width.
        **options: The other arguments of `conv2d`.

    >>> image = mt.ones("blocks:4,rows:8,cols:32,colors:3")  # 32 rows in all.
    >>> mt.layers.conv2d_with_blocks(image, mt.Dimension("maps", 16), h_blocks_dim="blocks").shape
    [blocks=4, rows=8, cols=32, maps=16]
    """
    blocks_dims = [h_blocks_dim, w_blocks_dim]
    return _convolve_blocks(
        x, output_dim, filter_size, strides, padding, blocks_dims, options, transposed=False
    )


def conv3d_with_blocks(
    x: Tensor,
    output_dim: Dimension,
    filter_size: Sizes = 3,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    *,
    d_blocks_dim: DimensionLike | None = None,
    h_blocks_dim: DimensionLike | None = None,
    w_blocks_dim: DimensionLike | None = None,
    **options: Any,
) -> Tensor:
    """`conv3d` of a volume in blocks, as in `conv2d_with_blocks`. `d_blocks_dim` cuts the depth."""
    blocks_dims = [d_blocks_dim, h_blocks_dim, w_blocks_dim]
    return _convolve_blocks(
        x, output_dim, filter_size, strides, padding, blocks_dims, options, transposed=False
    )


def conv2d_transpose_with_blocks(
    x: Tensor,
    output_dim: Dimension,
    filter_size: Sizes = 2,
    strides: Sizes = 2,
    padding: Padding = "SAME",
    *,
    d_blocks_dim: DimensionLike | None = None,
    h_blocks_dim: DimensionLike | None = None,
    w_blocks_dim: DimensionLike | None = None,
    **options: Any,
) -> Tensor:
    """`conv2d_transpose` of an image in blocks, with the arguments of `conv2d_with_blocks`."""
    blocks_dims = [h_blocks_dim, w_blocks_dim]
    return _convolve_blocks(
        x, output_dim, filter_size, strides, padding, blocks_dims, options, transposed=True
    )


def conv3d_transpose_with_blocks(
    x: Tensor,
    output_dim: Dimension,
    filter_size: Sizes = 2,
    strides: Sizes = 2,
    padding: Padding = "SAME",
    *,
    d_blocks_dim: DimensionLike | None = None,
    h_blocks_dim: DimensionLike | None = None,
    w_blocks_dim: DimensionLike | None = None,
    **options: Any,
) -> Tensor:
    """`conv3d_transpose` of a volume in blocks, with the arguments of `conv3d_with_blocks`."""
    blocks_dims = [d_blocks_dim, h_blocks_dim, w_blocks_dim]
    return _convolve_blocks(
        x, output_dim, filter_size, strides, padding, blocks_dims, options, transposed=True
    )


def _convolve_blocks(
    x: Tensor,
    output_dim: Dimension,
    filter_size: Sizes,
    strides: Sizes,
    padding: Padding,
    blocks_dims: Sequence[DimensionLike | None],
    options: Mapping[str, Any],
    transposed: bool,
) -> Tensor:
    """Joins the blocks, convolves the whole image, and cuts the result into blocks again.

    `blocks_dims` has an entry for each spatial dimension, which is None if that one is not cut.
    """
    rank = len(blocks_dims)
    if any(blocks_dims):
        if padding != "SAME":
            raise UserError("a convolution in blocks takes only SAME padding")
        if not transposed:
            padding = [((width - 1) // 2, width // 2) for width in per_dimension(filter_size, rank)]
    cuts = [
        (x.shape[blocks], dim)
        for blocks, dim in zip(blocks_dims, spatial_dims(x, rank), strict=True)
        if blocks
    ]
    output_order = [*x.shape.names[:-1], output_dim.name]

    # A joined dimension takes the name of its blocks, so it lies on the devices just as they did:
    # [blocks=4, rows=8] becomes [blocks=32].
    for blocks, dim in cuts:
        side_by_side = (x.shape - blocks).replace(dim, blocks, dim)
        joined = Dimension(blocks.name, blocks.size * dim.size)
        x = mt.replace_dimensions(mt.transpose(x, side_by_side), [blocks, dim], joined)
    y = convolve(
        x, output_dim, filter_size, strides, padding, **options, rank=rank, transposed=transposed
    )
    for blocks, dim in cuts:
        within_block = Dimension(dim.name, y.shape[blocks.name].size // blocks.size)
        y = mt.replace_dimensions(y, blocks.name, [blocks, within_block])
    return mt.transpose(y, output_order)
