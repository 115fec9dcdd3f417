"""Seeded example inputs. Each function takes a batch size and a random generator."""

import wave

import numpy as np

from benchmarks.models.storage import data_file

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def photographs(batch: int, random: np.random.Generator, size: int) -> np.ndarray:
    """Square crops of the photographs that scikit-image ships, channels last, from 0 to 1."""
    from skimage import data, transform

    sources = (data.chelsea, data.coffee, data.astronaut, data.rocket)
    first = int(random.integers(len(sources)))
    crops = []
    for item in range(batch):
        photograph = sources[(first + item) % len(sources)]()
        height, width, _ = photograph.shape
        side = int(min(height, width) * random.uniform(0.6, 1.0))
        top, left = random.integers(height - side + 1), random.integers(width - side + 1)
        crops.append(transform.resize(photograph[top : top + side, left : left + side], (size, size)))
    return np.stack(crops).astype(np.float32)


def imagenet(batch: int, random: np.random.Generator, size: int = 224) -> np.ndarray:
    """Photographs as ImageNet models take them: normalized, channels first."""
    normalized = (photographs(batch, random, size) - IMAGENET_MEAN) / IMAGENET_DEVIATION
    return np.ascontiguousarray(normalized.transpose(0, 3, 1, 2))


def pixels(batch: int, random: np.random.Generator, size: int) -> np.ndarray:
    """Photographs as int8 models take them: channels last, from -128 to 127."""
    return (np.rint(photographs(batch, random, size) * 255) - 128).astype(np.int8)


def strokes(batch: int, random: np.random.Generator) -> np.ndarray:
    """28x28 pictures of a slanted pen stroke, white on black."""
    row, column = np.mgrid[-14:14, -14:14]
    slant = random.uniform(-0.4, 0.4, (batch, 1, 1, 1))
    return (np.exp(-0.4 * (column - slant * row) ** 2) * (abs(row) < 10)).astype(np.float32)


def features(batch: int, random: np.random.Generator, shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    """Noise in place of a spectrogram."""
    noise = random.standard_normal((batch, *shape))
    return (np.clip(noise * 32, -128, 127) if dtype is np.int8 else noise).astype(dtype)


def tokens(batch: int, random: np.random.Generator, length: int = 128) -> dict[str, np.ndarray]:
    """Sentences of random words from BERT's vocabulary, with a few tokens of padding."""
    start, separator, first_word, vocabulary, padding = 101, 102, 2000, 30000, 9
    ids = random.integers(first_word, vocabulary, (batch, length), dtype=np.int64)
    ids[:, 0], ids[:, -padding - 1], ids[:, -padding:] = start, separator, 0
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def recording() -> np.ndarray:
    """Silero's test recording: 16 kHz, from -1 to 1."""
    with wave.open(str(data_file("silero_test.wav"))) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def voice(batch: int, random: np.random.Generator, window: int = 576) -> dict[str, np.ndarray]:
    """Windows of that recording, with the detector's initial state."""
    sound = recording()
    starts = random.integers(len(sound) - window, size=batch)
    return {
        "input": np.stack([sound[start : start + window] for start in starts]),
        "state": np.zeros((2, batch, 128), np.float32),
    }
