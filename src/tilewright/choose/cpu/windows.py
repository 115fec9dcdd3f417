"""The register tile of a depthwise convolution on a microcontroller: neighbouring results of a few channels.

They share the weights, and where the registers allow, each column of the inputs that is loaded.
"""

from __future__ import annotations

import math

from tilewright.choose.cpu.roles import LoopRoles
from tilewright.choose.cpu.tiling import RegisterTiling
from tilewright.core import scalar
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Apply, Cast, Load
from tilewright.hardware.instructions import offered
from tilewright.hardware.machine import Machine

MAX_STEP = 4
FEW_RESULTS = 4


def window_tile(roles: LoopRoles, machine: Machine, along: str) -> RegisterTiling | None:
    """None unless the stage sums products of bytes over a window that slides along its last loop but `along`."""
    assert roles.update
    window = next(iter(offered(machine.target.vector.instructions, "window")), None)
    others = [loop for loop in roles.loops if loop.name != along]
    match roles.update.value:
        case Apply("mul", (Cast(Load(dtype=DType.I8) as x), Cast(Load(dtype=DType.I8) as w)), DType.I32):
            pass
        case _:
            return None
    if not window or not others or len(roles.steps) != 2 or not all(loop.extent for loop in (*roles.steps, others[-1])):
        return None
    results, (rows, taps) = others[-1].name, (loop.name for loop in roles.steps)
    step, tap = roles.stride(x, results), roles.stride(x, taps)
    if not step or not tap or step % tap or not 0 < step // tap <= MAX_STEP or results in scalar.variables(w):
        return None
    extent, most = roles.extents[results], window.scalar_registers - roles.extents[taps]
    if (lanes := machine.lanes(DType.I32)) > 1:
        if roles.stride(x, along) != 1 or roles.extents[along] % lanes or not roles.is_constant(w):
            return None
        # Two registers hold an input and its product. A tile that shares no inputs needs only one for the weights.
        most = machine.target.vector.registers - 2
        sharing = most - roles.extents[taps]
        most = sharing if sharing > 1 and extent % sharing == 0 else most
    # A longer tile would save few instructions, and take more flash.
    if step > tap:
        most = min(most, 2 if lanes == 1 and extent % 2 == 0 else 3)
    elif extent > FEW_RESULTS + 1:
        most = min(most, FEW_RESULTS)
    if roles.stride(x, rows) is None or min(extent, most) < 2:
        return None
    height = math.ceil(extent / math.ceil(extent / most))
    inner = (along, *(loop.name for loop in others))
    return RegisterTiling(along, lanes, results, height, taps, inner=inner, window=window.name)
