"""A unit is read as it was meant, or refused."""

import pytest

from tilewright import TilewrightError
from tilewright.api.sweep.settings import parse_settings
from tilewright.core.documents import parse_document, read_document
from tilewright.hardware import units
from tilewright.hardware.load import target_text
from tilewright.hardware.target_file import read_target


def target(frequency="1 GHz", **level):
    keys = "".join(f", {key}: {value}" for key, value in level.items())
    text = f"version: 1\nname: t\nfrequency: {frequency}\nmemories: [{{name: DRAM}}, {{name: L1{keys}}}]"
    return read_target(parse_document(text, "t.yaml"))


@pytest.mark.parametrize(
    "text", ["32 Gb/s", "32 Gbit/s", "32Gbps", "32 b/cycle", "32 bits/cycle", "4 GBps", "4 gb/s", 4]
)
def test_bandwidths(text):
    assert target(bandwidth=text).memories[1].bandwidth == 4


@pytest.mark.parametrize(
    "text", ["512 Kib", "512 kibit", "0.5 Mib", "64 KiB", "64kib", "64K", "524288 b", "65536 Bytes"]
)
def test_sizes(text):
    assert units.parse_size(text) == 65536


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"frequency": 500}, "t.yaml:3: the frequency 500 needs a unit\n  Write '500 MHz'"),
        ({"frequency": 1.2}, "1.2 GHz"),
        ({"bandwidth": 25.6e9}, "25.6 GB/s"),
        ({"read_energy": 4e-12}, "4 pJ"),
        ({"size": 1.5}, "not a whole number of bytes"),
    ],
)
def test_a_bare_number_in_another_unit_is_refused(keys, message):
    with pytest.raises(TilewrightError, match=message):
        target(**keys)


@pytest.mark.parametrize(("text", "hertz"), [("500 Hz", 500), (32768, 32768), ("1e9", 1e9), (1234567.5, 1234567.5)])
def test_a_frequency_in_hertz_is_read_and_written(text, hertz):
    assert read_target(parse_document(target_text(target(text)), "again")).frequency == hertz


@pytest.mark.parametrize(
    ("listed", "values"),
    [
        ("4,8,16GB/s", "4GB/s 8GB/s 16GB/s"),
        ("800,400,200MHz", "800MHz 400MHz 200MHz"),
        ("64,128KiB", "64KiB 128KiB"),
        ("512,1KiB,2KiB", "512 1KiB 2KiB"),
        ("4,16", "4 16"),
        ("true,false", "true false"),
        ("512,1KiB", None),
        ("64KiB,128", None),
        ("256,512KiB,1MiB", None),
    ],
)
def test_the_values_of_a_sweep_share_their_unit(listed, values):
    if values:
        assert parse_settings([f"key={listed}"]) == {"key": values.split()}
    else:
        with pytest.raises(TilewrightError, match="only some of the values"):
            parse_settings([f"key={listed}"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_only_a_quoted_string_keeps_its_no_break_spaces(tmp_path, encoding):
    text = "```yaml\r\na:\r\n\xa0\xa0size:\xa064\xa0KiB\r\n\xa0\xa0name: &n 'x\xa0y'\r\n```\r\n"
    (path := tmp_path / "t.yaml").write_bytes(text.encode(encoding))
    assert read_document(path) == {"a": {"size": "64 KiB", "name": "x\xa0y"}}
