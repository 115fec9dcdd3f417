"""The same computations in PyTorch, which calls cuBLAS and cuDNN. `t` holds the inputs and weights by name."""


def product(t):
    return {"c": t["a"] @ t["b"]}


def resnet18(t):
    from torch.nn import functional

    def layer(x, convolution, norm, stride=1):
        weight = t[f"{convolution}.weight"]
        statistics = (t[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2), *statistics)

    x = functional.max_pool2d(layer(t["input"], "conv1", "bn1", 2).relu_(), 3, 2, 1)
    for path in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{path}.downsample.0.weight" in t else 1
        y = layer(layer(x, f"{path}.conv1", f"{path}.bn1", stride).relu_(), f"{path}.conv2", f"{path}.bn2")
        x = y.add_(layer(x, f"{path}.downsample.0", f"{path}.downsample.1", 2) if stride == 2 else x).relu_()
    return {"output": functional.linear(x.mean((2, 3)), t["fc.weight"], t["fc.bias"])}


def minilm(t, blocks, heads=12):
    from torch.nn import functional

    def linear(x, path):
        return functional.linear(x, t[f"{path}.weight"].T, t[f"{path}.bias"])

    def norm(x, path):
        return functional.layer_norm(x, x.shape[-1:], t[f"{path}.weight"], t[f"{path}.bias"])

    x = norm(functional.embedding(t["input"], t["word_embeddings"]) + t["position_embeddings"], "embeddings")
    mask = (t["input"] == 0).float()[:, None, None] * -10000
    for path in (f"layer.{index}" for index in range(blocks)):
        parts = (linear(x, f"{path}.attn.{name}") for name in ("query", "key", "value"))
        mixed = functional.scaled_dot_product_attention(
            *(y.unflatten(2, (heads, -1)).transpose(1, 2) for y in parts), mask
        )
        x = norm(linear(mixed.transpose(1, 2).flatten(2), f"{path}.attn.proj") + x, f"{path}.norm1")
        x = norm(linear(functional.gelu(linear(x, f"{path}.fc1")), f"{path}.fc2") + x, f"{path}.norm2")
    return {"output": x}


def _mvt(t):
    return {"x1": t["x1"].addmv(t["A"], t["y_1"]), "x2": t["x2"].addmv(t["A"].T, t["y_2"])}


def _gemver(t):
    a = t["A"].addr(t["u1"], t["v1"]).addr_(t["u2"], t["v2"])
    x = t["x"].addmv(a.T, t["y"], alpha=t["beta"]).add_(t["z"])
    return {"A": a, "x": x, "w": t["w"].addmv(a, x, alpha=t["alpha"])}


def _rank_update(t, left, right, both=False):
    """PyTorch has no product that computes one triangle only."""
    c = t["C"].addmm(left, right.T, beta=t["beta"], alpha=t["alpha"])
    return {"C": (c.addmm_(right, left.T, alpha=t["alpha"]) if both else c).tril_() + t["C"].triu(1)}


def _covariance(t):
    data = t["data"] - (mean := t["data"].sum(0) / t["float_n"])
    return {"mean": mean, "data": data, "cov": data.T @ data / (t["float_n"] - 1)}


POLYBENCH = {
    "gemm": lambda t: {"C": t["C"].addmm(t["A"], t["B"], beta=t["beta"], alpha=t["alpha"])},
    "2mm": lambda t: {"D": t["D"].addmm(t["A"] @ t["B"], t["C"], beta=t["beta"], alpha=t["alpha"])},
    "3mm": lambda t: {"G": (t["A"] @ t["B"]) @ (t["C"] @ t["D"])},
    "atax": lambda t: {"y": t["A"].T @ (t["A"] @ t["x"])},
    "bicg": lambda t: {"s": t["A"].T @ t["r"], "q": t["A"] @ t["p"]},
    "doitgen": lambda t: {"A": t["A"] @ t["C4"]},
    "gesummv": lambda t: {"y": (t["A"] @ t["x"]).addmv(t["B"], t["x"], beta=t["alpha"], alpha=t["beta"])},
    "mvt": _mvt,
    "gemver": _gemver,
    "covariance": _covariance,
    "syrk": lambda t: _rank_update(t, t["A"], t["A"]),
    "syr2k": lambda t: _rank_update(t, t["A"], t["B"], both=True),
    "symm": lambda t: {"C": t["C"].addmm(t["A"].tril() + t["A"].tril(-1).T, t["B"], beta=t["beta"], alpha=t["alpha"])},
    "trmm": lambda t: {"B": t["B"].addmm(t["A"].tril(-1).T, t["B"], beta=t["alpha"], alpha=t["alpha"])},
}
"""The kernels that PyTorch has functions for."""
