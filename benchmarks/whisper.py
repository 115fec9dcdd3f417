"""Whether Whisper's encoder and decoder, compiled, transcribe a clip as PyTorch does. It needs torch and transformers.

The decoder keeps its cache as state. One build of it takes the prompt and each later token.
"""

from __future__ import annotations

import argparse
import tempfile
import time
import warnings
import wave
from pathlib import Path

import numpy as np
import torch
from transformers import DynamicCache, EncoderDecoderCache, WhisperForConditionalGeneration, WhisperProcessor

import tilewright as tw

RATE = 16000
MOST_TOKENS = 200
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


class Encoder(torch.nn.Module):
    """Gives the keys and values that each layer of the decoder reads from the audio."""

    def __init__(self, model):
        super().__init__()
        self.model = model.model

    def forward(self, features):
        audio = self.model.encoder(features).last_hidden_state
        parts = (layer.encoder_attn for layer in self.model.decoder.layers)
        return tuple(
            project(audio).unflatten(2, (x.num_heads, -1)).transpose(1, 2)
            for x in parts
            for project in (x.k_proj, x.v_proj)
        )


class GivenCache(DynamicCache):
    """Holds tensors without copying them, so that the export has one Concat for each that grows."""

    def __init__(self, tensors):
        super().__init__(zip(tensors[::2], tensors[1::2], strict=True))
        for layer, keys, values in zip(self.layers, tensors[::2], tensors[1::2], strict=True):
            layer.keys, layer.values = keys, values


class Decoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, *tensors):
        audio, past = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
        cache = EncoderDecoderCache(GivenCache(past), GivenCache(audio))
        places = past[0].shape[2] + torch.arange(tokens.shape[1])
        mask = torch.where(torch.arange(past[0].shape[2] + tokens.shape[1]) <= places[:, None], 0.0, -torch.inf)
        given = {"attention_mask": mask[None, None], "position_ids": places[None], "past_key_values": cache}
        # The cache has all that the layers need of the audio, so they only look whether there is any.
        hidden = self.model.model.decoder(tokens, encoder_hidden_states=audio[0][:, 0], **given).last_hidden_state
        layers = cache.self_attention_cache.layers
        return self.model.proj_out(hidden), *(x for layer in layers for x in (layer.keys, layer.values))


def export(model, features, folder):
    names = [f"{layer}.{part}" for layer in range(model.config.decoder_layers) for part in ("key", "value")]
    audio_names = [f"audio.{name}" for name in names]
    inputs = (
        {"tokens": {1: "new"}} | {x: {} for x in audio_names} | {f"past_key_values.{x}": {2: "past"} for x in names}
    )
    outputs = {"logits": {1: "new"}} | {f"present.{name}": {2: "total"} for name in names}
    settings = {"opset_version": 17, "dynamo": False}
    encoder = Encoder(model).eval()
    audio = encoder(features)
    example = (torch.zeros(1, 3, dtype=torch.long), *audio, *(x[:, :, :5].clone() for x in audio))
    with warnings.catch_warnings(action="ignore"):
        ports = {"input_names": ["features"], "output_names": audio_names}
        torch.onnx.export(encoder, (features,), folder / "encoder.onnx", **ports, **settings)
        ports = {"input_names": list(inputs), "output_names": list(outputs), "dynamic_axes": inputs | outputs}
        torch.onnx.export(Decoder(model).eval(), example, folder / "decoder.onnx", **ports, **settings)


def transcribe(encoder, decoder, features, prompt, config):
    """The greedy tokens, with the same ones suppressed as in `generate`, and the logits before each."""
    audio, session = encoder.run({"features": features}), decoder.session()
    tokens, rows, new = [], [], prompt
    while len(tokens) < MOST_TOKENS:
        rows.append(session.run({"tokens": np.array([new]), **audio})["logits"][0, -1])
        scores = rows[-1].copy()
        scores[[*config.suppress_tokens, *([] if tokens else config.begin_suppress_tokens)]] = -np.inf
        if (new := [int(scores.argmax())]) == [config.eos_token_id]:
            break
        tokens += new
    return tokens, np.stack(rows)


def read_clip(path):
    with wave.open(str(path)) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, RATE):
            raise SystemExit(f"{path} must have one channel of 16-bit samples at {RATE} Hz.")
        return np.frombuffer(file.readframes(30 * RATE), np.int16) / np.float32(32768)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=Path, help="a WAV file of English speech, whose first 30 s are used")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a multilingual Whisper on the hub")
    arguments = parser.parse_args()
    processor = WhisperProcessor.from_pretrained(arguments.model)
    model = WhisperForConditionalGeneration.from_pretrained(arguments.model, attn_implementation="eager").eval()
    features = processor(read_clip(arguments.clip), sampling_rate=RATE, return_tensors="pt").input_features
    expected = model.generate(features, language="en", task="transcribe", max_new_tokens=MOST_TOKENS)[0].tolist()
    with tempfile.TemporaryDirectory() as name:
        export(model, features, folder := Path(name))
        encoder = tw.compile(folder / "encoder.onnx")
        sizes = {"new": (1, len(PROMPT)), "past": (0, model.config.max_target_positions - len(PROMPT))}
        decoder = tw.compile(folder / "decoder.onnx", dims=sizes, state="auto", last_row="logits")
    prompt = processor.tokenizer.convert_tokens_to_ids(PROMPT)
    given = encoder, decoder, features.numpy(), prompt, model.generation_config
    tokens, logits = transcribe(*given)
    start = time.perf_counter()
    transcribe(*given)
    seconds = time.perf_counter() - start
    wanted = model(features, decoder_input_ids=torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 :].numpy()
    print(f"PyTorch:    {processor.decode(expected)}\nTilewright: {processor.decode(tokens)}")
    error = np.abs(logits - wanted[: len(logits)]).max()
    print(f"{len(tokens)} tokens in {seconds:.2f} s. The logits differ by {error:.1e} at most.")
    if tokens != expected:
        raise SystemExit("The tokens differ.")


if __name__ == "__main__":
    main()
