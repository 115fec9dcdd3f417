"""For tests that run on a simulator."""

import pytest

from tilewright.hardware.load import load_target
from tilewright.toolchain.simulator import missing_simulator

DEVICES = ("aarch64", "riscv64", "hexagon-v66", "cortex-m4", "cortex-m55")


def needs(target):
    """A mark that skips a test, with the reason, if the target's simulator is not installed."""
    toolchain = load_target(target).toolchain
    reason = missing_simulator(toolchain) if toolchain.simulator else ""
    return pytest.mark.skipif(bool(reason), reason=reason)


def on(*targets):
    """Runs a test for each of the targets, or for all devices, as its argument `target`."""
    return pytest.mark.parametrize("target", [pytest.param(name, marks=needs(name)) for name in targets or DEVICES])
