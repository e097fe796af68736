"""What the kernel conformance tests share: the back ends under test, and comparisons whose failures
show where a kernel went wrong."""

from dataclasses import dataclass

import pytest
import torch

from minite._native import ops

BF16_STEP = 2.0**-8  # the most that rounding to BF16 changes a value, relative to it


@dataclass
class Target:
    """One back end, with a seeded source of inputs on its device."""

    name: str
    device: str

    def __post_init__(self):
        self.generator = torch.Generator(self.device).manual_seed(0)

    def __getattr__(self, op):
        return lambda *args, **kwargs: getattr(ops, op)(*args, **kwargs, backend=self.name)

    def normal(self, *shape, scale=1.0, mean=0.0, dtype=torch.bfloat16):
        values = torch.randn(shape, generator=self.generator, device=self.device)
        return (values * scale + mean).to(dtype)

    def awkward(self, rows, k):
        """Heavy tails, rows of very different sizes, and a block of zeros in every fifth row."""
        x = self.normal(rows, k).float() * self.normal(rows, k, scale=0.7).float().exp()
        x[::5, -16:] = 0
        return (x * self.normal(rows, 1, scale=2).float().exp()).bfloat16()

    def below(self, limit, *shape, dtype=torch.int32):
        return torch.randint(limit, shape, generator=self.generator, device=self.device).to(dtype)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def find_target(name, device):
    """Skips the test if this machine cannot run the back end."""
    plain = {"weights": "bf16", "activations": "bf16", "backend": name}
    try:
        ops.describe(plain, torch.device(device))
    except ValueError as refusal:
        pytest.skip(str(refusal))
    return Target(name, device)


def backends(devices):
    return [(name, device) for device in devices for name in ops.backends(torch.device(device))]


def _spans(indices, limit=8):
    spans = []
    for index in indices:
        if spans and spans[-1][1] == index - 1:
            spans[-1][1] = index
        else:
            spans.append([index, index])
    shown = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in spans[:limit])
    return shown + (f", ... {indices[-1]}" if len(spans) > limit else "")


def _report(what, wrong, actual, expected):
    lines = [f"{what}: {int(wrong.sum())} of {wrong.numel()} wrong in {tuple(wrong.shape)}"]
    got, wanted = actual[wrong].double(), expected[wrong].double()
    finite = got.isfinite() & wanted.isfinite()
    lines.append(f"  not finite: {int((~got.isfinite()).sum())}, zero: {int((got == 0).sum())}")
    if finite.any():
        got, wanted = got[finite], wanted[finite]
        miss, size = (got - wanted).abs().max(), wanted.square().mean().sqrt()
        ratio = (got / wanted).nanmedian()
        lines.append(f"  largest miss {miss:.4g} at RMS {size:.4g}, median ratio {ratio:.5g}")
    first = []
    for axis, size in enumerate(wrong.shape):
        hit = wrong.movedim(axis, 0).reshape(size, -1).any(1).nonzero().flatten().tolist()
        residues = f"; mod 64: {_spans(sorted({i % 64 for i in hit}))}" if size > 64 else ""
        lines.append(f"  axis {axis}: {len(hit)} of {size}: {_spans(hit)}{residues}")
        first.append(int(wrong[tuple(first)].reshape(size, -1).any(1).nonzero()[0]))
    run = (*first[:-1], slice(first[-1], first[-1] + 8))
    for name, tensor in (("got   ", actual), ("wanted", expected)):
        lines.append(
            f"  {name} from {first}: " + " ".join(f"{v:.9g}" for v in tensor[run].tolist())
        )
    pytest.fail("\n".join(lines), pytrace=False)


def assert_same(what, actual, expected):
    """Equal values, where a NaN equals a NaN."""
    expected = expected.to(actual.device)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    if torch.equal(actual, expected):
        return
    wrong = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if wrong.any():
        _report(what, wrong, actual, expected)


def assert_close(what, actual, expected, rms=BF16_STEP, each=4 * BF16_STEP):
    """Errors are relative to the RMS of their row, so that large rows cannot hide small ones.

    `rms` bounds their RMS, and `each` every one, with the value's own size added to its row's.
    """
    assert actual.shape == expected.shape, what
    expected = expected.to(actual.device, torch.float64)
    size = expected.square().mean(-1, keepdim=True).sqrt().clamp_min(1e-30)
    error = (actual.double() - expected).abs() / size
    overall = float(error.square().mean().sqrt())
    wrong = ~(error <= each * (1 + expected.abs() / size))
    if wrong.any() or overall > rms:
        wrong = wrong if wrong.any() else error > rms
        _report(f"{what} (relative RMS {overall:.3g}, limit {rms:.3g})", wrong, actual, expected)


def rms_norm(x, gain, epsilon):
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gain


def swiglu(gate_up, gelu=False):
    gate, up = gate_up.chunk(2, -1)
    functional = torch.nn.functional
    return (functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)) * up


def rope_table(positions, dim, device):
    angles = torch.arange(positions, device=device)[:, None] * torch.logspace(
        0, -4, dim // 2, dtype=torch.float64, device=device
    )
    return torch.cat([angles.cos(), angles.sin()], 1).float()


def split_and_rotate(qkv, angles, heads, kv_heads, gains, epsilon):
    """Queries, keys and values, as [rows, heads, head size], from their fused projection."""
    q, k, v = qkv.unflatten(1, (heads + 2 * kv_heads, -1)).split([heads, kv_heads, kv_heads], 1)
    cosine, sine = angles[:, None].chunk(2, -1)

    def rotate(x, gain):
        low, high = (x if gain is None else rms_norm(x, gain, epsilon)).chunk(2, -1)
        return torch.cat([low * cosine - high * sine, high * cosine + low * sine], -1)

    return rotate(q, gains[0]), rotate(k, gains[1]), v
