"""The target-independent passes, in the order in which they run. They are exact on integers, and can run again."""

from __future__ import annotations

from tilewright.optimize.activations import recognize_activations
from tilewright.optimize.algebra import simplify_algebra
from tilewright.optimize.attention import recognize_attention
from tilewright.optimize.common import share_common_subexpressions
from tilewright.optimize.constants import fold_constants
from tilewright.optimize.contractions import fold_transposes
from tilewright.optimize.dead_code import remove_dead_code
from tilewright.optimize.fusion import fuse_elementwise
from tilewright.optimize.heads import share_grouped_heads
from tilewright.optimize.narrowing import narrow_to_slices
from tilewright.optimize.normalizations import recognize_normalizations
from tilewright.optimize.ordering import order_for_memory
from tilewright.optimize.padding import fold_padding
from tilewright.optimize.rewriter import Pass
from tilewright.optimize.sinking import sink_views
from tilewright.optimize.views import merge_views
from tilewright.optimize.weights import fold_scales

PASSES: tuple[Pass, ...] = (
    fold_constants,
    simplify_algebra,
    merge_views,
    share_common_subexpressions,
    # Whole patterns are found while they are still as the exporter wrote them.
    recognize_normalizations,
    recognize_attention,
    narrow_to_slices,
    sink_views,
    # Attention over joined batch and head axes shows only now that the reshapes within it have cancelled.
    recognize_attention,
    merge_views,
    share_grouped_heads,
    fold_transposes,
    fold_padding,
    share_common_subexpressions,
    fuse_elementwise,
    # These look within one expression, so they follow fusion.
    recognize_activations,
    fold_scales,
    simplify_algebra,
    remove_dead_code,
    order_for_memory,
)
