"""Calibration data, as people save it."""

import tracemalloc

import numpy as np
import pytest

from tilewright import TilewrightError
from tilewright.core.dtypes import DType
from tilewright.graph.nodes import TensorType, Value
from tilewright.quantize.samples import read_samples
from tilewright.quantize.statistics import Histogram

IMAGE = Value("image", TensorType(DType.F32, (1, 2, 3)))
IDS = Value("ids", TensorType(DType.I64, (1, 4)))
IMAGES = np.arange(30, dtype=np.float32).reshape(5, 2, 3)
WORDS = np.arange(20).reshape(5, 4)


def read(calibration, *inputs):
    return [np.concatenate(arrays) for arrays in zip(*read_samples(calibration, inputs or [IMAGE]), strict=True)]


@pytest.mark.parametrize(
    "calibration",
    [
        {"image": IMAGES},
        {"any name": IMAGES[:, None].astype(np.float64)},
        [{"image": IMAGES[:2], "label": 7}, {"image": IMAGES[2:].tolist()}],
        ({"image": x} for x in IMAGES),
        IMAGES.astype(np.uint8),
    ],
)
def test_samples_in_memory(calibration):
    np.testing.assert_array_equal(read(calibration)[0], IMAGES, strict=True)


def test_samples_in_files(tmp_path):
    np.savez_compressed(tmp_path / "both.npz", ids=WORDS.astype(">i4"), image=np.asfortranarray(IMAGES), labels=[1])
    for folder in ("each", "by input", "archives"):
        (tmp_path / folder).mkdir()
    for number in range(5):
        with open(tmp_path / "each" / f"{number}.NPY", "wb") as file:
            np.save(file, IMAGES[number])
        np.savez(tmp_path / "archives" / f"{number}.npz", image=IMAGES[number], ids=WORDS[number])
    (tmp_path / "each" / "._0.npy").write_text("A Mac's resource fork")
    np.save(tmp_path / "by input" / "image.npy", IMAGES)
    np.save(tmp_path / "by input" / "ids.npy", WORDS)
    for source in ("each", "by input/image.npy"):
        np.testing.assert_array_equal(read(str(tmp_path / source))[0], IMAGES, strict=True)
    for source in ("both.npz", "by input", "archives"):
        for found, wanted in zip(read(tmp_path / source, IMAGE, IDS), (IMAGES, WORDS), strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)


def test_a_file_is_streamed(tmp_path):
    large = Value("x", TensorType(DType.F32, (1, 1 << 14)))
    np.savez_compressed(tmp_path / "large.npz", x=np.zeros((256, 1 << 14), np.float32))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_samples(tmp_path / "large.npz", [large])) == 256
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([], "no calibration samples"),
        (7, "cannot be int"),
        ([IMAGES], "not a dict"),
        ({"image": IMAGES, "id": WORDS}, "no samples of the input 'ids'"),
        ({"image": IMAGES, "ids": WORDS[:3]}, "different numbers of samples"),
        ({"image": IMAGES.swapaxes(1, 2), "ids": WORDS}, "5x3x2, but the model takes 1x2x3\n  Check the order"),
        ({"image": np.where(IMAGES == 20, np.nan, IMAGES), "ids": WORDS}, "NaN or infinity"),
        ({"image": IMAGES.astype(float) * 1e300, "ids": WORDS}, "NaN or infinity"),
        ({"image": IMAGES, "ids": WORDS + 0.5}, "cannot be held in i64"),
        ({"image": "cat.png", "ids": WORDS}, "not numbers"),
        ({"image": [[1], [1, 2]], "ids": WORDS}, "not a whole NumPy array"),
    ],
)
def test_bad_samples_are_refused(calibration, message):
    with pytest.raises(TilewrightError, match=message):
        read(calibration, IMAGE, IDS)


def test_bad_files_are_refused(tmp_path):
    np.savez(tmp_path / "objects.npz", image=np.array([{}, []], object))
    np.savez(tmp_path / "whole.npz", image=IMAGES)
    np.save(tmp_path / "whole.npy", IMAGES)
    for suffix in ("npz", "npy"):
        (tmp_path / f"cut.{suffix}").write_bytes((tmp_path / f"whole.{suffix}").read_bytes()[:-40])
    (tmp_path / "empty.npz").touch()
    (tmp_path / "folder").mkdir()
    for name, message in {
        "objects.npz": "not numbers",
        "cut.npz": "cannot be read",
        "cut.npy": "not a whole NumPy array",
        "empty.npz": "not a whole NumPy array",
        "folder": "no .npz, .npy or .pb files",
        "absent.npz": "no such file",
    }.items():
        with pytest.raises(TilewrightError, match=f"{name}.*{message}"):
            read(tmp_path / name)


def test_a_histogram_does_not_depend_on_the_order_of_its_samples():
    parts = [np.random.default_rng(seed).standard_normal((3, 100)) * 4.0**seed for seed in range(4)]
    growing, whole = Histogram(3), Histogram(3)
    for part in parts:
        growing.add(part)
    whole.add(np.concatenate(parts, 1))
    np.testing.assert_array_equal(growing.counts, whole.counts)
    assert whole.counts.sum() == 1200
