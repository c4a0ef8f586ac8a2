"""ONNX implementations of the two operations that PyTorch cannot trace.

onnxscript compiles the decorated functions from their source, so they are a subset of Python.
"""

# Its annotations, such as FLOAT[...] for any shape, are not Python's types.
# mypy: ignore-errors

from collections.abc import Sequence
from typing import Any

from onnxscript import DOUBLE, FLOAT, INT32, INT64, UINT8, script
from onnxscript import opset18 as op

CHUNK_VALUES = 2**18  # of the mask logits in one iteration, so that they stay in the cache


@script()
def resize_image(image: UINT8[...], size_limits: DOUBLE[...]) -> UINT8[...]:
    """Resize `image` [H, W, 3] to `size_limits` [2], as `build_inference_input` does."""
    size = op.Cast(op.Shape(image, end=2), to=DOUBLE.dtype)
    scale = op.ReduceMin(size_limits / op.Concat(op.ReduceMin(size), op.ReduceMax(size), axis=0))
    new_size = op.Max(op.Cast(size * scale + 0.5, to=INT64.dtype), 1)
    shape = op.Concat([1], new_size, [3], axis=0)
    resized = op.Resize(op.Unsqueeze(image, [0]), None, None, shape, mode="linear", antialias=1)
    return op.Squeeze(resized, [0])


@script()
def _assign_pixels(
    embeddings: FLOAT[...],
    features: FLOAT[...],
    scores: FLOAT[...],
    y_matrix: FLOAT[...],
    x_matrix: FLOAT[...],
    group_size: INT64,
) -> tuple[INT32[...], INT32[...]]:
    """Return the codes [H, W] and the areas [Q, 3] of one image, in chunks of rows.

    `y_matrix` [H, h] and `x_matrix` [w, W] resize the masks.
    """
    query_count = op.Shape(scores)
    # The best query is always included, because not every operator accepts an empty tensor.
    is_candidate = op.Or(scores > 0.0, op.Range(0, query_count[0], 1) == op.ArgMax(scores))
    query_indices = op.NonZero(is_candidate)[0]  # [n]
    weights = op.Unsqueeze(op.Gather(scores, query_indices), [1])
    if group_size == 0:  # only a softmax needs the other queries
        needed_embeddings = op.Gather(embeddings, query_indices)
    else:
        needed_embeddings = op.Identity(embeddings)
    logits = op.Transpose(features @ op.Transpose(needed_embeddings), perm=[2, 0, 1])

    height, width = op.Shape(y_matrix, end=1), op.Shape(x_matrix, start=1)
    row_count = op.Max(CHUNK_VALUES / (op.Shape(logits, end=1) * width), 1)
    chunk_count = (height + row_count - 1) / row_count
    chunks = op.SequenceEmpty(dtype=INT32.dtype)
    code_counts = op.Expand(0, 2 * query_count)
    mask_areas = op.Expand(0, op.Shape(query_indices))
    for index in range(chunk_count[0]):
        rows = op.Slice(y_matrix, index * row_count, (index + 1) * row_count, [0])
        chunk = op.Flatten(rows @ logits @ x_matrix)  # [n, pixels]
        if group_size == 0:
            masks = op.Sigmoid(chunk)
        else:
            shape = op.Concat([-1], group_size, op.Shape(chunk, start=1), axis=0)
            grouped_masks = op.Softmax(op.Reshape(chunk, shape), axis=1)
            masks = op.Gather(op.Flatten(grouped_masks, axis=2), query_indices)
        is_inside = op.Cast(masks >= 0.5, to=FLOAT.dtype)
        winners = op.ArgMax(masks * weights, axis=0)  # [1, pixels]
        is_winner_inside = op.Cast(op.GatherElements(is_inside, winners), to=INT64.dtype)
        codes = op.Squeeze(2 * op.Gather(query_indices, winners) + is_winner_inside, [0])
        ones = op.Expand(1, op.Shape(codes))
        code_counts = op.ScatterElements(code_counts, codes, ones, reduction="add")
        chunk_areas = op.ReduceSum(is_inside, [1], keepdims=0)
        mask_areas = mask_areas + op.Cast(chunk_areas, to=INT64.dtype)
        chunks = op.SequenceInsert(chunks, op.Cast(codes, to=INT32.dtype))

    all_mask_areas = op.ScatterElements(op.Expand(0, query_count), query_indices, mask_areas)
    areas = op.Concat(op.Reshape(code_counts, [-1, 2]), op.Unsqueeze(all_mask_areas, [1]), axis=1)
    is_selected = op.Cast(op.Unsqueeze(scores > 0.0, [1]), to=INT64.dtype)
    code_map = op.Reshape(op.ConcatFromSequence(chunks, axis=0), op.Concat(height, width, axis=0))
    return code_map, op.Cast(areas * is_selected, to=INT32.dtype)


def translate_assign_pixels(
    embeddings: FLOAT,
    features: FLOAT,
    scores: FLOAT,
    is_counted: None,
    flat_sizes: Sequence[INT64],
    softmax_group_size: int,
    use_triton: bool,
) -> tuple[Any, Any]:
    """The ONNX kernel of `adapt::assign_pixels`, for a batch of one image."""
    lengths = [op.Reshape(length, [1]) for length in flat_sizes]
    codes, areas = _assign_pixels(
        *(op.Squeeze(batch, [0]) for batch in (embeddings, features, scores)),
        _build_resize_matrix(op.Shape(features, start=1, end=2), *lengths[::2]),
        op.Transpose(_build_resize_matrix(op.Shape(features, start=2, end=3), *lengths[1::2])),
        op.Constant(value_ints=[softmax_group_size]),
    )
    return op.Unsqueeze(codes, [0]), op.Unsqueeze(areas, [0])


def _build_resize_matrix(
    input_size: INT64, padded_size: INT64, image_size: INT64, output_size: INT64
) -> FLOAT:
    """Return the matrix [output_size, input_size] that upsamples, crops and resizes one axis."""

    def resize_rows(matrix: FLOAT, row_count: INT64) -> FLOAT:
        shape = op.Concat(row_count, input_size, axis=0)
        return op.Resize(matrix, None, None, shape, mode="linear")

    identity = op.EyeLike(op.ConstantOfShape(op.Concat(input_size, input_size, axis=0)))
    cropped = op.Slice(resize_rows(identity, padded_size), [0], image_size, [0])
    return resize_rows(cropped, output_size)
