"""The schemas of the operators that ONNX Runtime's optimizers and quantizers write, which the onnx package lacks.

With a schema, a node's operands, types and attributes are checked as those of a standard node are, so an attribute
that is not listed here is refused by name. An entry reads `inputs -> outputs | attributes`:

    x:T  an operand and its type variable      x?:T  an optional one      x*:T  any number of them
    axis=-1  an attribute with its default     axis:int  one without      axis:int!  one that is required
"""

from __future__ import annotations

import ast
import functools

import onnx
from onnx.defs import OpSchema

DOMAIN = "com.microsoft"

_FLOATS, _BYTES = ("float16", "float", "double"), ("int8", "uint8")
_TYPES = {
    **dict.fromkeys(("T", "U", "V"), _FLOATS),
    **dict.fromkeys(("Q", "R", "S"), _BYTES),
    "F": ("float",),
    "I": ("int32",),
    "L": ("int64",),
    "B": ("bool",),
    "Bytes": ("uint8",),
    "Small": ("int4", "uint4", "uint8"),
    "Index": ("int32", "int64"),
    "Whole": ("int4", "uint4", "int16", "uint16", "int32", *_BYTES),
    "Any": (*_FLOATS, *_BYTES),
}

_WINDOW = "auto_pad='NOTSET' pads:ints strides:ints"
_CONV = f"{_WINDOW} kernel_shape:ints dilations:ints group=1"
_FUSED_CONV = f"X:T W:T B?:T Z?:T -> Y:T | {_CONV} activation:string activation_params:floats"
_PRODUCT = "alpha=1.0 transA=0 transB=0"
_ACTIVATION = "activation:string activation_alpha:float activation_beta:float activation_gamma:float"
_SKIP_RESULTS = "output:T mean?:F inv_std_var?:F input_skip_bias_sum?:T | epsilon=1e-12"
_GROUPS = "activation:int! groups:int! channels_last=1 epsilon=1e-5"
_HEADS = "num_heads:int! scale:float mask_filter_value:float unidirectional=0"
_UNARY = "X:Q X_scale:F X_zero_point?:Q Y_scale:F Y_zero_point?:Q -> Y:Q |"
_BINARY = "A:Q A_scale:F A_zero_point?:Q B:Q B_scale:F B_zero_point?:Q C_scale:F C_zero_point?:Q -> C:Q |"

_DEFAULT_DOMAIN = {
    "LayerNormalization": "X:T Scale:V B?:V -> Y:V Mean?:U InvStdDev?:U | axis=-1 epsilon=1e-5 stash_type=1",
    "SimplifiedLayerNormalization": "X:T scale:V -> Y:V inv_std_var?:U | axis=-1 epsilon=1e-5 stash_type=1",
}

_OWN_DOMAIN = {
    "Gelu": "X:T -> Y:T |",
    "BiasGelu": "A:T B:T -> C:T |",
    "FastGelu": "X:T bias?:T -> Y:T |",
    "QuickGelu": "X:T -> Y:T | alpha=1.702",
    "BiasSplitGelu": "X:T bias:T -> Y:T |",
    "BiasAdd": "X:T bias:T skip:T -> Y:T |",
    "BiasSoftmax": "data:T bias:T -> output:T | axis=1 is_inner_broadcast:int!",
    "CDist": "A:T B:T -> C:T | metric='sqeuclidean'",
    "FusedConv": _FUSED_CONV,
    "NhwcFusedConv": _FUSED_CONV,
    "NhwcConv": f"X:T W:T B?:T -> Y:T | {_CONV}",
    "NhwcMaxPool": f"x:Q -> y:Q | {_WINDOW} kernel_shape:ints! dilations:ints ceil_mode=0",
    "FusedGemm": f"A:T B:T C?:T -> Y:T | {_PRODUCT} beta=1.0 {_ACTIVATION}",
    "FusedMatMul": f"A:T B:T -> Y:T | {_PRODUCT} transBatchA=0 transBatchB=0",
    "TransposeMatMul": f"A:T B:T -> Y:T | {_PRODUCT}",
    "GemmFastGelu": "X:T W:T bias?:T -> Y:T |",
    "SkipLayerNormalization": f"input:T skip:T gamma:T beta?:T bias?:T -> {_SKIP_RESULTS}",
    "SkipSimplifiedLayerNormalization": f"input:T skip:T gamma:T bias?:T -> {_SKIP_RESULTS}",
    "GroupNorm": f"X:T gamma:V beta:V -> Y:T | {_GROUPS}",
    "SkipGroupNorm": f"X:T gamma:V beta:V skip:T bias?:T -> Y:T S?:T | {_GROUPS}",
    "EmbedLayerNormalization": """
        input_ids:I segment_ids?:I word_embedding:T position_embedding:T segment_embedding?:T gamma:T beta:T mask?:I
        position_ids?:I -> output:T mask_index?:I embedding_sum?:T | epsilon=1e-12 mask_index_type:int""",
    "QEmbedLayerNormalization": """
        input_ids:I segment_ids?:I word_embedding_quant:Q position_embedding_quant:Q segment_embedding?:Q
        gamma_quant:Q beta_quant:Q mask?:I word_embedding_scale:F position_embedding_scale:F segment_embedding_scale?:F
        gamma_scale:F beta_scale:F word_embedding_zero_point:Q position_embedding_zero_point:Q
        segment_embedding_zero_point?:Q gamma_zero_point:Q beta_zero_point:Q -> layernorm_out:F mask_index_out:I
        | epsilon=1e-12""",
    "Attention": f"""
        input:T weights:T bias?:T mask_index?:I past?:T attention_bias?:T past_sequence_length?:I -> output:T present?:T
        | {_HEADS} qkv_hidden_sizes:ints do_rotary:int rotary_embedding_dim:int past_present_share_buffer:int""",
    "QAttention": f"""
        input:Q weight:R bias:T input_scale:T weight_scale:T mask_index?:I input_zero_point?:Q weight_zero_point?:R
        past?:T -> output:T present?:T | {_HEADS} do_rotary:int past_present_share_buffer:int""",
    "MultiHeadAttention": f"""
        query:T key?:T value?:T bias?:T key_padding_mask?:I attention_bias?:T past_key?:T past_value?:T
        past_sequence_length?:I cache_indirection?:I -> output:T present_key?:T present_value?:T qk?:U | {_HEADS}""",
    "GroupQueryAttention": """
        query:T key?:T value?:T past_key?:T past_value?:T seqlens_k:I total_sequence_length:I cos_cache?:T sin_cache?:T
        position_ids?:L attention_bias?:T head_sink?:T k_scale?:F v_scale?:F q_norm_weight?:T k_norm_weight?:T
        query_seqlens?:I -> output:T present_key?:T present_value?:T output_qk?:T
        | num_heads:int! kv_num_heads:int! scale:float softcap:float causal=1 local_window_size=-1 do_rotary:int
        rotary_interleaved:int smooth_softmax=-1 qk_output=0 qk_norm_epsilon=1e-6 q_norm_epsilon:float
        k_norm_epsilon:float sliding_window_cache=0 k_quant_type='NONE' v_quant_type='NONE' kv_cache_bit_width:int""",
    "RotaryEmbedding": """
        input:T position_ids:L cos_cache:T sin_cache:T -> output:T
        | interleaved:int num_heads:int rotary_embedding_dim:int is_packed_batching:int scale:float""",
    "MatMulNBits": """
        A:T B:Bytes scales:T zero_points?:Any g_idx?:I bias?:T -> Y:T
        | K:int! N:int! block_size:int! bits=4 accuracy_level=0 weight_prepacked=0""",
    "GatherBlockQuantized": """
        data:Small indices:Index scales:T zero_points?:Small -> output:T
        | bits=4 block_size=128 gather_axis=0 quantize_axis=1""",
    "DynamicQuantizeMatMul": "A:F B:Q b_scale:F b_zero_point?:Q bias?:F -> Y:F |",
    "MatMulIntegerToFloat": "A:Q B:R a_scale:T b_scale:T a_zero_point?:Q b_zero_point?:R bias?:T -> Y:T |",
    "DynamicQuantizeLSTM": """
        X:F W:Q R:Q B?:F sequence_lens?:I initial_h?:F initial_c?:F P?:F W_scale:F W_zero_point:Q R_scale:F
        R_zero_point:Q -> Y?:F Y_h?:F Y_c?:F | activations:strings activation_alpha:floats activation_beta:floats
        clip:float direction='forward' hidden_size:int input_forget=0""",
    "QuantizeLinear": "x:T y_scale:T y_zero_point?:Whole -> y:Whole | axis:int",
    "DequantizeLinear": "x:Whole x_scale:T x_zero_point?:Whole -> y:T | axis:int",
    "QGemm": f"""
        A:Q a_scale:F a_zero_point:Q B:R b_scale:F b_zero_point:R C?:I y_scale?:F y_zero_point?:S -> Y:Any
        | {_PRODUCT}""",
    "QLinearConv": f"""
        x:Q x_scale:F x_zero_point:Q w:R w_scale:F w_zero_point:R y_scale:F y_zero_point:S B?:I -> y:S
        | {_CONV} channels_last=0""",
    "QLinearAdd": _BINARY,
    "QLinearMul": _BINARY,
    "QLinearSigmoid": _UNARY,
    "QLinearLeakyRelu": f"{_UNARY} alpha=0.01",
    "QLinearSoftmax": f"{_UNARY} axis=-1 opset:int!",
    "QLinearReduceMean": f"{_UNARY} axes:ints! keepdims:int!",
    "QLinearGlobalAveragePool": f"{_UNARY} channels_last=0",
    "QLinearAveragePool": f"{_UNARY} {_WINDOW} kernel_shape:ints! ceil_mode=0 count_include_pad=0 channels_last=0",
    "QLinearConcat": "Y_scale:F Y_zero_point:Q inputs*:Any -> Y:Q | axis:int!",
    "QLinearWhere": """
        condition:B X:Q x_scale:F x_zero_point:Q Y:Q y_scale:F y_zero_point:Q z_scale:F z_zero_point:Q -> Z:Q |""",
}

ENTRIES = {"": _DEFAULT_DOMAIN, DOMAIN: _OWN_DOMAIN}


def _parameter(word: str) -> OpSchema.FormalParameter:
    name, variable = word.split(":")
    options = OpSchema.FormalParameterOption
    option = {"?": options.Optional, "*": options.Variadic}.get(name[-1], options.Single)
    return OpSchema.FormalParameter(name.rstrip("?*"), variable, param_option=option, is_homogeneous=name[-1] != "*")


def _attribute(word: str) -> OpSchema.Attribute:
    if "=" in word:
        name, default = word.split("=")
        return OpSchema.Attribute(name, onnx.helper.make_attribute(name, ast.literal_eval(default)))
    name, kind = word.rstrip("!").split(":")
    return OpSchema.Attribute(name, getattr(OpSchema.AttrType, kind.upper()), required=word.endswith("!"))


@functools.cache
def runtime_schema(domain: str, op_type: str) -> OpSchema | None:
    """ONNX Runtime's schema for an operator that Tilewright imports. Each has only one version."""
    entry = ENTRIES.get(domain, {}).get(op_type)
    if entry is None:
        return None
    operands, attributes = entry.split("|")
    inputs, outputs = ([_parameter(word) for word in side.split()] for side in operands.split("->"))
    variables = dict.fromkeys(parameter.type_str for parameter in inputs + outputs)
    return OpSchema(
        op_type,
        domain,
        1,
        inputs=inputs,
        outputs=outputs,
        type_constraints=[(name, [f"tensor({kind})" for kind in _TYPES[name]], "") for name in variables],
        attributes=[_attribute(word) for word in attributes.split()],
    )


def remedy_for(domain: str) -> str | None:
    """What to do about an unsupported operator in one of ONNX Runtime's domains."""
    if domain in ("com.microsoft.nchwc", "com.ms.internal.nhwc"):
        return (
            "ONNX Runtime laid this file out for one processor. Use the original model, or save that again with "
            "graph_optimization_level set to ORT_ENABLE_EXTENDED."
        )
    if domain == DOMAIN:
        return "Use the model from before ONNX Runtime optimized or quantized it, or supply this as a custom operator."
    return None
