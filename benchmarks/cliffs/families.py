"""The list of families, and the drawing of a case."""

from benchmarks.cliffs import images, tensors
from benchmarks.cliffs.case import Case

FAMILIES = {
    family.__name__: family
    for family in (
        images.convolution,
        images.few_inputs,
        images.few_outputs,
        images.convolution_1d,
        images.convolution_3d,
        images.grouped,
        images.depthwise,
        images.transposed_convolution,
        images.pool,
        images.chain,
        images.squeeze_and_excite,
        images.concat_and_split,
        images.resize,
        images.movement,
        tensors.linear,
        tensors.few_rows,
        tensors.product_of_inputs,
        tensors.attention,
        tensors.recurrent,
        tensors.row_normalization,
        images.image_normalization,
        tensors.reduction,
        tensors.elementwise,
        tensors.indexing,
        tensors.float16,
        images.quantized,
        tensors.dynamically_quantized,
        images.detection_head,
        tensors.tokens,
        images.batch,
        tensors.signal,
    )
}


def draw(seed: int, number: int) -> Case:
    """The families take turns, and a case depends only on the seed and its number."""
    case = Case(seed, number)
    case.family = list(FAMILIES)[number % len(FAMILIES)]
    results = FAMILIES[case.family](case)
    case.outputs = [x.name for x in (results if isinstance(results, list) else [results])]
    return case
