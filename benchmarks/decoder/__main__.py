"""Decoding and prompts against llama.cpp and ONNX Runtime: `python -m benchmarks.decoder FILE.onnx --llama DIR`.

FILE.onnx is SmolLM2-135M-Instruct in float32, as `examples/chat/export.py` writes it. DIR holds `llama-bench` and
`llama-quantize`. It also needs the packages `gguf`, `onnx_ir` and `tokenizers`.
"""

import argparse
import inspect
import logging
import textwrap
import time
from pathlib import Path

import numpy as np
from tokenizers import CompiledTokenizer, Tokenizer

import tilewright as tw
from benchmarks.decoder.peers import CHECKPOINT, RuntimeSession, llama_rate, quantized_file
from benchmarks.models.storage import hub_file
from benchmarks.table import print_heading, print_row
from benchmarks.timing import interleaved_medians

DIMS = {
    "batch_size": 1,
    "sequence_length": (1, 512),
    "past_sequence_length": (0, 2047),
    "total_sequence_length": (1, 2048),
}
PROMPTS = ("The capital of France is", "def fibonacci(n):", "Once upon a time, in a small village,")
STEPS = 16


def advance(session, tokens) -> np.ndarray:
    """The logits of these tokens, which follow those that the session has seen."""
    end = session.length + len(tokens)
    places = np.arange(session.length, end)[None]
    feed = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, end), np.int64), "position_ids": places}
    return session.run(feed)["logits"][0]


def greedy(session, tokens: list[int], count: int) -> list[int]:
    session.reset()
    found = [int(advance(session, tokens)[-1].argmax())]
    while len(found) < count:
        found.append(int(advance(session, found[-1:])[-1].argmax()))
    return found


def divergence(logits: np.ndarray, reference: np.ndarray) -> float:
    """The mean Kullback-Leibler divergence from the reference's distribution, in nats."""
    ours, theirs = (x - np.logaddexp.reduce(x, 1, keepdims=True) for x in map(np.float64, (logits, reference)))
    return float((np.exp(theirs) * (theirs - ours)).sum(1).mean())


def accuracy(path: Path, tokenizer: CompiledTokenizer) -> None:
    reference, session = RuntimeSession(path), tw.compile(path, state="auto", dims=DIMS).session()
    for prompt in PROMPTS:
        tokens = tokenizer.encode(prompt).ids
        assert greedy(session, tokens, 64) == greedy(reference, tokens, 64), prompt
    print(f"In float32, 64 greedy tokens equal ONNX Runtime's for {len(PROMPTS)} prompts.")
    # The documentation of two of Python's own modules is real text that every machine has.
    text = tokenizer.encode(inspect.getdoc(argparse) + inspect.getdoc(textwrap.TextWrapper)).ids[:512]
    reference.reset()
    exact = advance(reference, text)
    print_heading(f"Divergence from float32 over {len(text)} tokens", ["Ours", "--quantize int8", "ONNX Runtime's"])
    for form in ("int8", "int4"):
        ours = (tw.compile(path, state="auto", dims=DIMS, weights=form, quantize=x) for x in (None, "int8"))
        sessions = *(model.session() for model in ours), RuntimeSession(quantized_file(path, form))
        print_row(form, [f"{divergence(advance(x, text), exact):.5f}" for x in sessions])


def decoding(session, tokens: list[int], past: int):
    """Fills the cache, and gives a function that takes some steps from there."""
    session.truncate(min(session.length, past))
    while session.length < past:
        advance(session, tokens[session.length : min(past, session.length + 512)])

    def steps() -> None:
        session.truncate(past)
        for token in tokens[:STEPS]:
            advance(session, [token])

    return steps


def speed(path: Path, programs: Path, threads: int) -> None:
    tokens = np.random.default_rng(0).integers(100, 40000, 2000).tolist()
    columns = ["Compile, s", "Weights, MB", "Past of 64", "Past of 2,000", "Prompt of 128", "ONNX Runtime's int8"]
    print_heading(f"Tokens a second on {threads} thread(s): ours / llama.cpp's", columns)
    runtime = RuntimeSession(quantized_file(path, "dynamic"), threads)
    for form, kind in (("int8", "Q8_0"), ("int4", "Q4_0")):
        sessions, rows = {}, {}
        for name, quantize in ((form, None), (f"{form}, --quantize int8", "int8")):
            start, options = time.perf_counter(), {"weights": form, "quantize": quantize, "threads": threads}
            model = tw.compile(path, state="auto", dims=DIMS, last_row=["logits"], **options)
            sessions[name] = model.session()
            advance(sessions[name], tokens[:64])
            rows[name] = [f"{time.perf_counter() - start:.0f}", f"{model.report['weights_bytes'] / 1e6:.0f}"]
        for past in (64, 2000):
            sides = {name: decoding(session, tokens, past) for name, session in sessions.items()}
            # The peer is another process, so our turns come before and after its own.
            before, peer = interleaved_medians(sides, 0.1), llama_rate(programs, kind, threads, past, 0, STEPS)
            for name, after in interleaved_medians(sides, 0.1).items():
                rows[name].append(f"{2 * STEPS / (before[name] + after):.0f} / {peer:.0f}")
        every = {**sessions, "": runtime}
        sides = {name: lambda x=x: (x.reset(), advance(x, tokens[:128])) for name, x in every.items()}
        times, peer = interleaved_medians(sides, 0.1), llama_rate(programs, kind, threads, 0, 128, 0)
        for name, cells in rows.items():
            print_row(name, [*cells, f"{128 / times[name]:.0f} / {peer:.0f}", f"{128 / times['']:.0f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama", type=Path, help="the folder of llama.cpp's programs; without it, only accuracy")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--unchecked", action="store_true", help="leave out the checks of accuracy")
    arguments = parser.parse_args()
    logging.getLogger("tilewright").setLevel(logging.ERROR)
    if not arguments.unchecked:
        accuracy(arguments.model, Tokenizer.from_file(str(hub_file(CHECKPOINT, "tokenizer.json"))).compile())
    for threads in arguments.threads if arguments.llama else ():
        speed(arguments.model, arguments.llama, threads)


if __name__ == "__main__":
    main()
