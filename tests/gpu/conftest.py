import pytest


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    """Only the emulator counts bytes and finds races, so these tests use it even beside a GPU."""
    monkeypatch.setenv("TILEWRIGHT_EMULATE", "1")
