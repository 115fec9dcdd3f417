"""The operators of `ai.onnx.ml` that prepare features: scaling, imputing, selecting and encoding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, apply, cast, select
from tilewright.frontend.limits import check_shape
from tilewright.frontend.onnx.node import OnnxNode
from tilewright.frontend.onnx.operands import Operand, Text
from tilewright.frontend.onnx.operators.gathers import take
from tilewright.frontend.onnx.operators.ml_scores import feature_rows, numbers
from tilewright.frontend.onnx.registry import operator
from tilewright.frontend.onnx.tensors import text_constant
from tilewright.frontend.onnx.text import recoded
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.indexing import Check


def _per_feature(b: Builder, node: OnnxNode, name: str, x: Value, dtype: DType) -> Value:
    values, features = numbers(node, name, dtype), (1, *x.shape)[-1]
    expect(values.size in (1, features), f"the attribute {name!r} has {values.size} entries for {features} features")
    return b.constant(values.reshape(()) if values.size == 1 else values, name=f"{node.name}.{name}")


@operator("ai.onnx.ml::Scaler")
def scaler(b: Builder, node: OnnxNode, x: Value) -> Value:
    result = b.cast(x, DType.F64 if x.dtype is DType.F64 else DType.F32)
    for name, function in (("offset", "sub"), ("scale", "mul")):
        if node.attributes.get(name):
            result = b.apply(function, result, _per_feature(b, node, name, x, result.dtype))
    return b.cast(result, DType.F32)


@operator("ai.onnx.ml::Normalizer")
def normalizer(b: Builder, node: OnnxNode, x: Value) -> Value:
    rows, norm = feature_rows(b, x), node.choice("norm", "MAX", "L1", "L2")
    if norm == "MAX":
        sizes = b.reduce("max", rows, [1])
    elif norm == "L1":
        sizes = b.reduce("add", b.apply("abs", rows), [1])
    else:
        sizes = b.apply("sqrt", b.reduce("add", b.apply("mul", rows, rows), [1]))
    return b.reshape(b.map(lambda x, size: select(apply("eq", size, 0), x, x / size), rows, sizes), x.shape)


@operator("ai.onnx.ml::Binarizer")
def binarizer(b: Builder, node: OnnxNode, x: Value) -> Value:
    real = x.dtype if x.dtype.is_float else DType.F64
    return b.map(lambda x: cast(cast(x, real) > node.number("threshold"), x.dtype), x)


@operator("ai.onnx.ml::Imputer")
def imputer(b: Builder, node: OnnxNode, x: Value) -> Value:
    kind = "float" if x.dtype.is_float else "int64"
    missing, wide = node.attributes[f"replaced_value_{kind}"], x.dtype if x.dtype.is_float else DType.I64

    def filled(x: Expr, fill: Expr) -> Expr:
        return select(apply("ne", x, x) if math.isnan(missing) else apply("eq", cast(x, wide), missing), fill, x)

    return b.map(filled, x, _per_feature(b, node, f"imputed_value_{kind}s", x, x.dtype))


@operator("ai.onnx.ml::ArrayFeatureExtractor")
def array_feature_extractor(b: Builder, node: OnnxNode, x: Value, indices: Value) -> Value:
    expect(x.rank > 0, "a scalar has no features")
    rows = b.reshape(x, (1, *x.shape)) if x.rank == 1 else x
    return take(b, rows, b.reshape(indices, [indices.type.size]), rows.rank - 1)


@operator("ai.onnx.ml::FeatureVectorizer")
def feature_vectorizer(b: Builder, node: OnnxNode, *inputs: Value) -> Value:
    """Each input is cut, or padded with zeros, to the width that the node states for it."""
    expect(all(x.rank > 0 for x in inputs), "a scalar has no features")
    rows = [b.reshape(x, (x.shape[0], math.prod(x.shape[1:])) if x.rank > 1 else (1, *x.shape)) for x in inputs]
    widths = node.integers("inputdimensions", [x.shape[1] for x in rows])
    expect(len(widths) == len(rows) and min(widths) >= 0, "'inputdimensions' must have a width for each input")
    check_shape([rows[0].shape[0], sum(widths)])
    parts = [
        b.pad(b.cast(b.slice(x, 1, 0, width), DType.F32), [(0, 0), (0, max(width - x.shape[1], 0))])
        for x, width in zip(rows, widths, strict=True)
    ]
    return b.concat(parts, 1)


def _position(b: Builder, x: Value | Text, keys: Sequence[Any]) -> Value:
    """For each element, the last position of a key that it equals, counted from 1, or else 0. NaN equals NaN."""
    expect(len(keys) > 0, "it has no categories or keys for the type of its input")
    expect(isinstance(x, Text) == isinstance(keys[0], str), "its keys are not of the type of its input")
    if isinstance(x, Text):
        places = {key: place for place, key in enumerate(keys, 1)}
        return recoded(b, x.value, b.constant([places.get(name, 0) for name in x.names], DType.I32))
    has_nan = any(map(math.isnan, keys))

    def candidate(x: Expr, key: Expr, place: Expr) -> Expr:
        equal = apply("eq", cast(x, key.dtype), key)
        return select(equal | (apply("ne", x, x) & apply("ne", key, key)) if has_nan else equal, place + 1, 0)

    stored = b.constant(keys, x.dtype if x.dtype.is_float else DType.I64, "keys")
    candidates = b.map(candidate, b.reshape(x, (*x.shape, 1)), stored, b.positions(len(keys), dtype=DType.I32))
    return b.reduce("max", candidates, [x.rank], keep=False)


@operator("ai.onnx.ml::OneHotEncoder")
def one_hot_encoder(b: Builder, node: OnnxNode, x: Value | Text) -> Value:
    categories = node.attributes.get("cats_strings" if isinstance(x, Text) else "cats_int64s", ())
    place = _position(b, x if isinstance(x, Text) else b.cast(x, DType.I64), categories)
    if not node.flag("zeros"):
        place = b.add(Check("a value is none of the encoder's categories"), place, b.map(lambda x: x > 0, place))
    columns = b.positions(len(categories), dtype=DType.I32)
    return b.map(lambda x, i: cast(apply("eq", x, i + 1), DType.F32), b.reshape(place, (*place.shape, 1)), columns)


def _translated(
    b: Builder, x: Value | Text, keys: Sequence[Any], values: Sequence[Any], default: Any, dtype: DType | None
) -> Operand:
    """The value of each element's key. A `dtype` of None stands for text."""
    expect(len(keys) == len(values), f"it has {len(keys)} keys and {len(values)} values")
    if dtype:
        return b.take(b.constant([default, *values], dtype, "values"), _position(b, x, keys), 0)
    # The default comes last among the names, so that the index of a class is its position.
    text = text_constant("values", [*values, default])
    entries = b.constant(np.roll(np.asarray(text.value.constant), 1), name="values")
    return Text(b.take(entries, _position(b, x, keys), 0), text.names)


def _both_ways(b: Builder, node: OnnxNode, x: Value | Text, words: Sequence[str], codes: Sequence[int]) -> Operand:
    if isinstance(x, Text):
        return _translated(b, x, words, codes, node.integer("default_int64"), DType.I64)
    return _translated(b, x, codes, words, node.text("default_string"), None)


@operator("ai.onnx.ml::CategoryMapper")
def category_mapper(b: Builder, node: OnnxNode, x: Value | Text) -> Operand:
    return _both_ways(b, node, x, node.attributes.get("cats_strings", ()), node.integers("cats_int64s"))


def _contents(tensor: Value | Text) -> tuple[Sequence[Any], DType | None]:
    if isinstance(tensor, Text):
        return [tensor.names[index] for index in np.asarray(tensor.value.constant).flat], None
    expect(isinstance(tensor, Value), "its keys and values must be text, or numbers of an ordinary type")
    return np.asarray(tensor.constant).reshape(-1).tolist(), tensor.dtype


def _encoder_list(node: OnnxNode, role: str) -> tuple[Sequence[Any], DType | None]:
    """The keys or the values of a LabelEncoder, and their type, which is None for text."""
    if tensor := node.attributes.get(f"{role}_tensor"):
        return _contents(tensor)
    kinds = {"strings": None, "int64s": DType.I64, "floats": DType.F32}
    given = [(entries, dtype) for kind, dtype in kinds.items() if (entries := node.attributes.get(f"{role}_{kind}"))]
    expect(len(given) == 1, f"it takes exactly one list of {role}")
    return given[0]


@operator("ai.onnx.ml::LabelEncoder")
def label_encoder(b: Builder, node: OnnxNode, x: Value | Text) -> Operand:
    if node.opset < 2:
        words = node.attributes.get("classes_strings", ())
        return _both_ways(b, node, x, words, range(len(words)))
    (keys, _), (values, dtype) = _encoder_list(node, "keys"), _encoder_list(node, "values")
    default = node.attributes[f"default_{'string' if dtype is None else 'float' if dtype.is_float else 'int64'}"]
    if tensor := node.attributes.get("default_tensor"):
        defaults, default_type = _contents(tensor)
        expect(len(defaults) == 1 and default_type is dtype, "'default_tensor' must be one value of the values' type")
        default = defaults[0]
    return _translated(b, x, keys, values, default, dtype)
