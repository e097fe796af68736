"""A linear layer in each format, for the tests of dense and grouped GEMMs."""

import pytest
import torch

from minite._native import ops

FORMATS = {
    "bf16": ("bf16", "bf16", "fp8_exact"),
    "w4a16": ("nvfp4", "bf16", "max"),
    "w4a8": ("nvfp4", "fp8", "fp8_exact"),
    "w8a8": ("fp8", "fp8", "max"),
    "w4a4": ("nvfp4", "nvfp4", "fp8_exact"),
    "w4a4_max": ("nvfp4", "nvfp4", "max"),
    "w4a4_four_over_six": ("nvfp4", "nvfp4", "four_over_six"),
}
RULE_RANGES = {"max": 2688, "four_over_six": 1536, "fp8_exact": 192}
LAYER_TOLERANCE = 0.004  # rounding the output to BF16 alone gives about 0.0017

each_format = pytest.mark.parametrize("kind", FORMATS)
main_formats = pytest.mark.parametrize("kind", ["bf16", "w4a16", "w4a8", "w8a8", "w4a4"])


def round_to_fp8(x, amax=None):
    amax = x.float().abs().amax(1, keepdim=True) if amax is None else amax
    scale = torch.full_like(amax, 448) / amax.where(amax > 0, 448)
    return (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() / scale


class Layer:
    """A weight on one back end, beside its float64 value."""

    def __init__(self, target, kind, weight, bias=None):
        weights, self.activations, self.rule = FORMATS[kind]
        self.format = {
            "weights": weights,
            "activations": self.activations,
            "rule": self.rule,
            "backend": target.name,
        }
        try:
            ops.describe(self.format, weight.device)
        except ValueError as refusal:
            if "FP8" not in str(refusal) or weights == "fp8":  # other units must run every format
                raise
            pytest.skip(str(refusal))
        self.target, self.k, self.bias = target, weight.shape[1], bias
        self.weight, self.multipliers, self.exact = weight, None, weight.double()
        if weights == "nvfp4":
            self.codes, self.scales, amax = target.quantize(weight, "row", "1d", self.rule)
            self.weight = ops.pack_weight(self.codes, self.scales, self.format)
            self.multipliers = amax / RULE_RANGES[self.rule]
            self.exact = ops.dequantize(self.codes, self.scales, amax, self.rule).double()
        elif weights == "fp8":
            made = ops.quantize_weight(weight, self.format, None, None, target.name)
            self.codes, self.scales, self.multipliers, _ = made
            self.weight = ops.pack_weight(self.codes, self.scales, self.format)
            self.exact = round_to_fp8(weight).double()

    def multiply(self, data, multipliers):
        return ops.gemm(
            data, multipliers, self.weight, self.multipliers, self.k, self.format, self.bias
        )

    def __call__(self, x, amax=None):
        return self.multiply(*ops.prepare(x, self.format, amax=amax)[:2])

    def rounded(self, x, amax=None):
        if self.activations == "nvfp4":
            outer = "row" if amax is None else "tensor"
            return ops.dequantize(*self.target.quantize(x, outer, "1d", self.rule, amax), self.rule)
        if self.activations == "bf16":
            return x
        return round_to_fp8(x, amax)

    def expected(self, x, amax=None):
        product = self.rounded(x, amax).double() @ self.exact.T
        return product if self.bias is None else product + self.bias.double()


def random_layer(target, kind, n, k, bias=True):
    weight = target.normal(n, k).float() * target.normal(n, 1, scale=0.2, mean=1).float()
    return Layer(target, kind, (weight * k**-0.5).bfloat16(), target.normal(n) if bias else None)
