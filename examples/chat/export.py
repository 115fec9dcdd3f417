"""Exports a chat model from the Hugging Face hub, or from a folder, for `chat.cpp`.

It writes decoder.onnx, vocabulary.gguf, and chat_template.h with the tokens that go around the turns of a conversation.
It needs torch, transformers and gguf.
"""

import argparse
import itertools
import json
import warnings
from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM, DynamicCache, PreTrainedTokenizerFast

SAMPLE = "I'm sure it's 12345.67, WE'LL see!!  Na\u00efve caf\u00e9 \u4f60\u597d \U0001f600\n\n\tx = f(y);   100"
"""The program checks that its tokenizer splits this text as the checkpoint's does."""


class JoinedCache(DynamicCache):
    """Joins each layer's new keys and values to the past ones with one Concat each, and remembers the results."""

    def __init__(self, past):
        super().__init__()
        self.past, self.present = past, []

    def update(self, keys, values, layer, *_, **__):
        self.present += [torch.cat([self.past[2 * layer + n], new], 2) for n, new in enumerate((keys, values))]
        return self.present[-2:]


class Decoder(torch.nn.Module):
    """Takes only new tokens and the cache. Their positions and the causal mask follow from the cache's length."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, *past):
        cache, seen = JoinedCache(past), past[0].shape[2]
        places = torch.arange(tokens.shape[1]) + seen
        is_later = torch.arange(seen + tokens.shape[1]) > places.unsqueeze(1)
        mask = torch.where(is_later, -torch.inf, 0.0)[None, None]
        result = self.model(tokens, attention_mask=mask, position_ids=places[None], past_key_values=cache)
        return result.logits, *cache.present


def export_decoder(model, path):
    with torch.no_grad():
        layers = model(torch.zeros(1, 4, dtype=torch.long), use_cache=True).past_key_values.layers
        past = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
        names = [f"{layer}.{part}" for layer, part in itertools.product(range(len(layers)), ("key", "value"))]
        inputs = {"input_ids": {1: "tokens"}} | {f"past_key_values.{name}": {2: "past"} for name in names}
        outputs = {"logits": {1: "tokens"}} | {f"present.{name}": {2: "total"} for name in names}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                Decoder(model).eval(),
                (torch.zeros(1, 3, dtype=torch.long), *past),
                str(path),
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_axes=inputs | outputs,
                opset_version=17,
                dynamo=False,
            )


def write_vocabulary(tokenizer, rules, splitting, path):
    """A GGUF file without tensors."""
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for added in rules["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in rules["model"]["merges"]])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def template_header(tokenizer, stops):
    """The template is applied to a conversation of placeholders, and cut where they land."""
    turns = [{"role": role, "content": "\0"} for role in ("user", "assistant", "user")]
    texts = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True).split("\0")
    parts = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
    lists = dict(zip(("before_first_message", "before_reply", "after_reply"), parts, strict=False))
    lists |= {"stops": stops, "sample_tokens": tokenizer.encode(SAMPLE, add_special_tokens=False)}
    lines = ["// Written by export.py.", "#pragma once", "", "#include <cstdint>", "#include <vector>", ""]
    lines += [f"inline const std::vector<int32_t> {name}{{{', '.join(map(str, x))}}};" for name, x in lists.items()]
    lines.append(f"inline const char sample_text[] = {json.dumps(SAMPLE, ensure_ascii=False)};")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--splitting", default="smollm", help="llama.cpp's name for how text is split, such as qwen2")
    arguments = parser.parse_args()
    # This class follows tokenizer.json as it is. AutoTokenizer may choose one with its own way to split text.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, attn_implementation="eager")
    if not tokenizer.chat_template:
        parser.error(f"{arguments.model} has no chat template. Choose an instruction-tuned model.")
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    if rules["model"]["type"] != "BPE" or rules["model"]["byte_fallback"]:
        parser.error(f"{arguments.model} does not use byte-level BPE, which is the vocabulary that this script writes.")
    if getattr(model.config, "sliding_window", None):
        parser.error(f"{arguments.model} attends within a sliding window, which this script's mask does not have.")
    stops = torch.tensor(model.generation_config.eos_token_id or tokenizer.eos_token_id).reshape(-1).tolist()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    (arguments.folder / "chat_template.h").write_text(template_header(tokenizer, stops), encoding="utf-8")
    write_vocabulary(tokenizer, rules, arguments.splitting, arguments.folder / "vocabulary.gguf")
    export_decoder(model.eval(), arguments.folder / "decoder.onnx")


if __name__ == "__main__":
    main()
