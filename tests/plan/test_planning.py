"""Fusion, layouts, in-place updates, shared functions and the RAM budget."""

import re

import numpy as np
import pytest

import tilewright as tw
from tests.harness import build, source_of
from tests.layers import Net, host_with, schedules
from tilewright.core.scalar import apply
from tilewright.plan.layouts import reshaped_order
from tilewright.tree.interpreter import run_program


def descriptions(model):
    return [layer["description"].split(":")[0] for layer in model.report["layers"]]


def test_bias_residual_and_activation_join_their_convolution_in_place():
    net = Net()
    x = net.conv(net.input(1, 3, 8, 8), 16)
    y = net.map(lambda a, b: apply("max", a + b, 0.0), net.conv(net.conv(x, 16, 1), 16, 1), x)
    model = net.check(net.reduce("add", y, [2, 3]))
    assert len(model.report["layers"]) == 4
    assert "InOut<float, 64, 16> output" in source_of(model)
    assert model.report["ram_bytes"] == 2 * x.type.bytes


def test_a_tensor_that_is_read_later_is_not_overwritten():
    net = Net()
    x = net.matmul(net.input(6, 20), net.weights(20, 20))
    y = net.apply("add", net.matmul(x, net.weights(20, 20)), x)
    net.check(net.matmul(net.apply("mul", net.matmul(y, net.weights(20, 20)), x), net.weights(20, 3)))


def test_reshapes_and_transposes_between_layers_move_nothing():
    net = Net()
    nhwc = net.transpose(net.conv(net.transpose(net.input(1, 6, 6, 16), (0, 3, 1, 2)), 24, 1), (0, 2, 3, 1))
    model = net.check(net.matmul(net.reshape(nhwc, (36, 24)), net.weights(24, 5)))
    assert [kind.split()[0] for kind in descriptions(model)] == ["convolution", "product"]


@pytest.mark.parametrize(
    ("old", "order", "new", "expected"),
    [
        ((1, 8, 4, 5), (0, 2, 3, 1), (1, 8, 20), (0, 2, 1)),
        ((1, 8, 4, 5), (0, 2, 3, 1), (2, 4, 4, 5), (2, 3, 0, 1)),
        ((1, 8, 4, 5), (0, 2, 3, 1), (1, 160), None),
        ((1, 8, 1, 1), (0, 2, 3, 1), (1, 8), (0, 1)),
    ],
)
def test_a_reshape_is_a_view_unless_it_joins_axes_that_are_stored_apart(old, order, new, expected):
    assert reshaped_order(old, order, new) == expected


def test_identical_layers_share_a_function_and_keep_their_own_weights():
    net = Net()
    x = net.input(4, 24)
    for _ in range(6):
        x = net.apply("tanh", net.matmul(x, net.weights(24, 24)))
    report = net.check(x).report
    assert (len(report["layers"]), len({layer["function"] for layer in report["layers"]})) == (6, 1)


def inverted_residuals(net, size=40):
    x = net.conv(net.input(1, 3, size, size), 8)
    for stride in (1, 2, 1):
        y = net.conv(net.conv(net.conv(x, 48, 1), 48, groups=48, stride=stride), 8, 1)
        x = net.apply("add", x, y) if stride == 1 else y
    return net.reduce("add", x, [2, 3])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.tools
def test_a_chain_is_fused_only_when_its_tensors_leave_the_cache(threads):
    small, large = (
        net.check(inverted_residuals(net), target=host_with(size), threads=threads)
        for net, size in [(Net(), 1 << 17), (Net(), 1 << 23)]
    )
    assert any("line buffers" in schedule for schedule in schedules(small))
    assert not any("line buffers" in schedule for schedule in schedules(large))


def test_a_model_is_fused_until_it_fits_without_more_work():
    free, tight = (
        net.check(inverted_residuals(net), **limit).report
        for net, limit in [(Net(), {}), (Net(), {"max_ram": 150_000})]
    )
    assert tight["ram_bytes"] <= 150_000 < free["ram_bytes"] / 3
    assert tight["executed_macs"] == tight["macs"]


def test_a_refusal_names_the_least_ram_that_works():
    def fitted(limit):
        net = Net()
        return net.check(inverted_residuals(net, 20), max_ram=limit)

    with pytest.raises(tw.TilewrightError, match=r"limit.*set by") as refusal:
        fitted(1000)
    least = int(re.search(r"least that would is (\d+) bytes", str(refusal.value))[1])
    assert fitted(least).report["ram_bytes"] <= least
    with pytest.raises(tw.TilewrightError, match="limit"):
        fitted(least * 9 // 10)


def test_the_interpreter_agrees_on_the_lowered_program():
    net = Net()
    x = net.input(1, 3, 5, 5)
    model = build(net.graph([x], [net.pool(net.conv(net.conv(x, 5), 5, groups=5))]))
    values = net.values(x.shape)
    (interpreted,) = run_program(model.compilation.program, [values])
    np.testing.assert_allclose(interpreted, *model.run({"x0": values}).values(), atol=1e-5)


def lower_product(c, a, steps):
    for _ in range(steps):
        for i in range(40):
            for j in range(i + 1):
                for k in range(10):
                    c[i, j] += a[i, k] * a[j, k]


def test_a_nest_is_counted_with_its_triangles_and_one_run_time_step():
    inputs = {"c": np.zeros((40, 40)), "a": np.zeros((40, 10)), "steps": 5}
    report = tw.compile(lower_product, inputs=inputs, schedule="none").report
    assert report["macs"] == 40 * 41 // 2 * 10
    assert report["macs"] / 2 < report["predicted"]["cycles"] < report["macs"] * 8
    assert "steps = 1" in report["layers"][0]["description"]


def test_the_layers_of_a_loop_count_once_for_each_iteration():
    model = build(
        """<ir_version: 8, opset_import: ["": 17]>
        power (float[4,4] x) => (float[4,4] y) <int64 n = {6}> {
            y = Loop(n, , x) <body = step (int64 i, bool go, float[4,4] p) => (bool more, float[4,4] q) {
                more = Identity(go)  q = MatMul(p, x) }>
        }"""
    )
    assert model.report["macs"] == model.report["executed_macs"] == 6 * 64


def test_chains_end_at_their_smallest_tensors(monkeypatch):
    monkeypatch.setattr("tilewright.plan.chains.CYCLES_PER_BYTE", 100)  # every fusion that is tried is kept
    net = Net()
    x = net.input(1, 16, 48, 48)
    for _ in range(2):
        x = net.conv(net.conv(net.conv(x, 96, kernel=1), 96, groups=96), 16, kernel=1)
    model = net.check(net.pool(x), target=host_with(1 << 17, like="x86-64-v3"))
    assert model.report["ram_bytes"] < 96 * 48 * 48 * 4, "no expanded tensor is stored whole"
