"""The peers' files for a Llama checkpoint, and their runs."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from benchmarks.models.storage import cache_folder, hub_file

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def gguf_file(kind: str, programs: Path) -> Path:
    """For timing only: it has no vocabulary, and its rotary pairs are in the checkpoint's order."""
    import gguf
    import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16.
    from safetensors.numpy import load_file

    path, source = cache_folder() / f"smollm2-{kind}.gguf", cache_folder() / "smollm2-f16.gguf"
    if not source.exists():
        config, writer = json.loads(hub_file(CHECKPOINT, "config.json").read_text()), gguf.GGUFWriter(source, "llama")
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(config["vocab_size"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config["rope_theta"])
        for name, values in load_file(hub_file(CHECKPOINT, "model.safetensors")).items():
            for old, new in _GGUF_NAMES.items():
                name = name.replace(old, new)
            writer.add_tensor(name, values.astype(np.float16 if values.ndim == 2 else np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    if not path.exists():
        subprocess.run([programs / "llama-quantize", source, path, kind], check=True, capture_output=True)
    return path


def llama_rate(programs: Path, kind: str, threads: int, past: int, prompt: int, steps: int) -> float:
    """The median tokens a second, at the better of its two kinds of attention."""
    options = {"m": gguf_file(kind, programs), "t": threads, "d": past, "p": prompt, "n": steps, "fa": "0,1", "r": 3}
    flags = [text for key, value in options.items() for text in (f"-{key}", str(value))]
    done = subprocess.run([programs / "llama-bench", *flags, "-o", "json"], check=True, capture_output=True)
    return max(float(np.median(test["samples_ts"])) for test in json.loads(done.stdout))


def quantized_file(source: Path, form: str) -> Path:
    """By ONNX Runtime's dynamic quantizer for `dynamic`, or as MatMulNBits in blocks of 32 for `int8` and `int4`."""
    from onnxruntime.quantization import QuantType, matmul_nbits_quantizer, quantize_dynamic

    path = source.with_suffix(f".{form}.onnx")
    if not path.exists() and form == "dynamic":
        quantize_dynamic(source, path, weight_type=QuantType.QInt8)
    elif not path.exists():
        quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(onnx.load(source), bits=int(form[3:]), block_size=32)
        quantizer.process()
        onnx.save(quantizer.model.model, path)
    return path


class RuntimeSession:
    """ONNX Runtime, with the cache moved by hand."""

    def __init__(self, path: Path, threads: int = 1) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        self.session = onnxruntime.InferenceSession(path, options)
        self.reset()

    def reset(self) -> None:
        caches = (x for x in self.session.get_inputs() if x.name.startswith("past"))
        self.past = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in caches}
        self.length = 0

    def run(self, feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        logits, *present = self.session.run(None, feed | self.past)
        self.past, self.length = dict(zip(self.past, present, strict=True)), present[0].shape[2]
        return {"logits": logits}
