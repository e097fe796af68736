"""The drop-in layers: values and gradients against float64, and life in a training loop."""

import copy
import json
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.functional import pad, rms_norm
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

import minite
from minite.nn import Experts, GroupedLinear, Linear, NormLinear

# The relative error of a gradient. E4M3 rounds a Gaussian by 2.7% and NVFP4 by 9.5%, or by 14%
# stochastically; two operands add in squares.
TOLERANCES = {"bf16": 0.005, "dequantized": 0.005, "fp8": 0.045, "nvfp4": 0.2}


def randn(device, *shape):
    return torch.randn(shape, device=device).bfloat16().float().requires_grad_()


def decoded(x, outer, block="1d", amax=None):
    x = x.detach().bfloat16()
    q = minite.quantize(pad(x, (0, -x.shape[1] % 16)), outer, block, "fp8_exact", amax)
    return q.dequantize()[:, : x.shape[1]].double()


def error(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


def backward_operands(mode, x, weight, block="1d"):
    if mode == "dequantized":
        return decoded(x, "row"), decoded(weight, "tensor", block)
    return x.detach().double(), weight.detach().double()


@pytest.mark.parametrize(("k", "n", "block"), [(128, 96, "1d"), (128, 96, "2d"), (40, 130, "1d")])
@pytest.mark.parametrize("mode", TOLERANCES)
def test_linear_matches_float64(device, mode, k, n, block):
    layer = Linear(k, n, device=device, recipe=f"nvfp4,backward={mode},weight_block={block}")
    x, grad = randn(device, 75, k), randn(device, 75, n).detach()
    out = layer(x)
    out.backward(grad)
    exact = decoded(x, "row") @ decoded(layer.weight, "tensor", block).T + layer.bias
    assert error(out, exact) < 0.004
    values, weight = backward_operands(mode, x, layer.weight, block)
    assert error(x.grad, grad.double() @ weight) < TOLERANCES[mode]
    assert error(layer.weight.grad, grad.double().T @ values) < TOLERANCES[mode]
    assert error(layer.bias.grad, grad.sum(0)) < 1e-5


@pytest.mark.parametrize("experts", [0, 3])
@pytest.mark.parametrize("mode", TOLERANCES)
def test_fp8_layers_match_float64(device, mode, experts):
    def rounded(x):
        x = x.detach().bfloat16().float()
        scale = torch.full((), 448.0, device=device) / x.abs().amax(-1, keepdim=True)
        return ((x * scale).to(torch.float8_e4m3fn).float() / scale).double()

    options = {"bias": False, "device": device, "recipe": f"fp8,backward={mode}"}
    layer = GroupedLinear(experts, 72, 130, **options) if experts else Linear(72, 130, **options)
    count = max(experts, 1)
    x, grad = randn(device, count * 50, 72), randn(device, count, 50, 130).detach()
    out = (layer(x, [50] * experts) if experts else layer(x)).view_as(grad)
    out.backward(grad)
    values, weight = x.view(count, 50, 72), layer.weight.view(count, 130, 72)
    assert error(out, rounded(values) @ rounded(weight).mT) < 0.004
    values, weight = (rounded(t) if mode == "dequantized" else t.double() for t in (values, weight))
    assert error(x.grad.view_as(values), grad.double() @ weight) < TOLERANCES[mode]
    assert error(layer.weight.grad.view_as(weight), grad.double().mT @ values) < TOLERANCES[mode]


def test_the_nvfp4_backward_is_seeded_and_averages_out(device):
    layer = Linear(64, 64, device=device, recipe="nvfp4,backward=nvfp4,weight_block=2d")
    x, grad = randn(device, 32, 64), randn(device, 32, 64).detach()

    def draw(seed):
        torch.manual_seed(seed)
        return torch.autograd.grad(layer(x), x, grad)[0]

    assert torch.equal(draw(1), draw(1))
    exact = grad.double() @ decoded(layer.weight, "tensor", "2d")
    mean = torch.stack([draw(seed) for seed in range(100)]).mean(0)
    assert error(mean, exact) < 0.03 < 0.1 < error(draw(0), exact)


def test_norm_linear_is_a_norm_and_then_a_linear_layer(device):
    fused, plain = NormLinear(64, 48, device=device, eps=1e-3), Linear(64, 48, device=device)
    fused.norm_weight.data = randn(device, 64).detach()
    plain.weight, plain.bias = fused.weight, fused.bias
    x, grad = randn(device, 2, 20, 64), randn(device, 2, 20, 48).detach()
    got, wanted = fused(x), plain(rms_norm(x, [64], fused.norm_weight, 1e-3))
    assert error(got, wanted) < 0.01
    leaves = [x, *fused.parameters()]
    for pair in zip(*(torch.autograd.grad(y, leaves, grad) for y in (got, wanted)), strict=True):
        assert error(*pair) < 0.01


@pytest.mark.parametrize("counts", [[37, 0, 150, 1], [0, 0, 188, 0]])
@pytest.mark.parametrize("mode", TOLERANCES)
def test_grouped_linear_matches_float64(device, mode, counts):
    layer = GroupedLinear(4, 80, 72, bias=True, device=device, recipe=f"nvfp4,backward={mode}")
    layer.weight.data[0] *= 100  # A shared outer scale would show in the others.
    x, grad = randn(device, 188, 80), randn(device, 188, 72).detach()
    out = layer(x, torch.tensor(counts, device=device))
    torch.full((4, 80, 80), torch.nan, device=device)  # for an unwritten result to reuse
    out.backward(grad)
    pieces = zip(*(t.split(counts) for t in (x, out, grad.double(), x.grad)), strict=True)
    for e, (rows, got, grad_out, grad_rows) in enumerate(pieces):
        if not len(rows):
            assert not layer.weight.grad[e].any()
            continue
        exact = decoded(rows, "row") @ decoded(layer.weight[e], "tensor").T + layer.bias[e]
        assert error(got, exact) < 0.005
        values, weight = backward_operands(mode, rows, layer.weight[e])
        assert error(grad_rows, grad_out @ weight) < 1.3 * TOLERANCES[mode]
        assert error(layer.weight.grad[e], grad_out.T @ values) < 1.3 * TOLERANCES[mode]


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4,rule=max"])
def test_fp8_gradients_of_experts_that_span_many_tiles(device, recipe):
    counts = [700, 0, 129, 300] * (5 if device == "cuda" else 1)
    layer = GroupedLinear(len(counts), 528, 400, device=device, recipe=f"{recipe},backward=fp8")
    x, grad = randn(device, sum(counts), 528), randn(device, sum(counts), 400).detach()
    layer(x, counts).backward(grad)
    parts = list(zip(x.split(counts), grad.split(counts), layer.weight, strict=True))
    assert error(x.grad, torch.cat([g @ w for _, g, w in parts])) < TOLERANCES["fp8"]
    assert error(layer.weight.grad, torch.stack([g.T @ v for v, g, _ in parts])) < TOLERANCES["fp8"]


@pytest.mark.parametrize("recipe", ["nvfp4", "w4a8", "w4a16", "nvfp4,activation_outer=static"])
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_fault_shows_in_its_row_alone(device, recipe, fault):
    layer, x = Linear(32, 16, device=device, recipe=recipe), torch.randn(3, 32, device=device)
    if "static" in recipe:
        with pytest.raises(minite.InputError, match="calibrating"):
            layer(x)
        with minite.nn.calibrating(layer):
            layer(x)
    clean = layer(x)
    x[1, 5] = fault
    assert not layer(x)[1].isfinite().any() and torch.equal(layer(x)[::2], clean[::2])


@pytest.mark.parametrize("fields", ["backward=fp8", "backward=dequantized,weight_block=2d"])
def test_experts_packed_in_batches_equal_experts_packed_alone(device, fields):
    """Two of these experts fit a batch."""
    n, k = (1024, 1408) if device == "cpu" else (4096, 6144)
    recipe = f"nvfp4,{fields}"
    layer = GroupedLinear(3, k, n, device=device, recipe=recipe)
    alone = GroupedLinear(1, k, n, device=device, recipe=recipe)
    with torch.no_grad():
        layer.weight.mul_(torch.tensor([1.0, 30.0, 0.1], device=device).view(3, 1, 1))
    x, grad = randn(device, 2, k), randn(device, 2, n).detach()

    def run(layer, counts):
        out = layer(x, torch.tensor(counts, device=device))
        return out, torch.autograd.grad(out, x, grad)[0]

    for expert in range(3):
        alone.load_state_dict({"weight": layer.weight[expert, None]})
        out, grad_x = run(layer, [2 * (i == expert) for i in range(3)])
        wanted, wanted_grad = run(alone, [2])
        assert torch.equal(out, wanted)
        assert error(grad_x, wanted_grad.double()) < 0.005


def test_static_scales_are_saved_beside_the_state_dict(tiny_folder, device):
    def load():
        model = AutoModelForCausalLM.from_pretrained(tiny_folder("qwen3_moe")).to(device)
        return minite.convert(model, "nvfp4,activation_outer=static", quiet=True)

    saved, restored, tokens = load(), load(), torch.arange(40, device=device)[None]
    with minite.nn.calibrating(saved):
        saved(tokens[:, :5])
    scales = json.loads(json.dumps(minite.nn.input_amax(saved)))
    assert "model.layers.1.mlp.experts.down_proj" in scales
    restored.load_state_dict(saved.state_dict())
    with pytest.raises(minite.InputError, match="load_input_amax"):
        restored(tokens)
    minite.nn.load_input_amax(restored, scales)
    assert torch.equal(restored(tokens).logits, saved(tokens).logits)
    with pytest.warns(UserWarning, match="keeps those of its earlier weights"):
        restored.load_state_dict(saved.state_dict())


def test_bad_or_partial_static_scales_are_not_kept():
    layer = Linear(16, 16, recipe="nvfp4,activation_outer=static")
    for scales, message in [({"other": 1}, "named 'other'"), ({"": -1}, "positive"), ([], "list")]:
        with pytest.raises(minite.InputError, match=message):
            minite.nn.load_input_amax(layer, scales)
    with pytest.raises(ZeroDivisionError), minite.nn.calibrating(layer):
        layer(torch.ones(16)).sum().item() / 0
    with pytest.raises(minite.InputError, match="first run the model"):
        minite.nn.input_amax(layer)


def test_empty_strided_and_autocast_inputs(device):
    layer, x = NormLinear(32, 16, device=device), torch.randn(32, 6, device=device).T
    assert torch.equal(layer(x), layer(x.contiguous())) and layer(x[0]).shape == (16,)
    layer(x[:0].requires_grad_()).sum().backward()
    assert not layer.weight.grad.any()
    with torch.autocast(device, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    grouped = GroupedLinear(2, 32, 16, device=device)
    grouped(x[:0], [0, 0]).sum().backward()
    assert not grouped.weight.grad.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Linear(32, 16)(torch.ones(2, 16)), r"shape \[..., 32\], got"),
        (lambda: NormLinear(40, 16), "multiple of 16, got 40"),
        (lambda: GroupedLinear(2, 16, 16)(torch.ones(3, 16), [1, 1]), "add up to the number"),
        (lambda: GroupedLinear(2, 16, 16)(torch.ones(3, 16), [3]), "must be 2 integers"),
        (
            lambda: Experts(2, 16, 16)(torch.ones(1, 16), torch.tensor([[2]]), torch.ones(1, 1)),
            "below",
        ),
        (lambda: minite.convert(nn.Linear(16, 16), "nvfp4,keep_bf16=mlp"), "matches no layer"),
        (lambda: minite.convert(nn.Linear(16, 16), "nvfp4,backend=tpu"), "backend must be one"),
        (lambda: minite.convert(minite.Model.from_config("tiny")), "with_recipe"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(minite.InputError, match=message):
        call()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(40, 64), nn.Linear(40, 64, bias=False)
        self.out = NormLinear(64, 32)
        self.experts = Experts(4, 32, 16)
        self.grouped = GroupedLinear(2, 32, 16, bias=True)

    def forward(self, x):
        x = self.out(self.gate_proj(x) * self.up_proj(x))
        weights, chosen = x[:, :4].topk(2)
        return self.grouped(self.experts(x, chosen, weights), [3, len(x) - 3])


@pytest.fixture
def block(device):
    return minite.convert(Block().to(device), quiet=True)


def gradients(block, run):
    x = torch.arange(400.0, device=block.up_proj.weight.device).sin().view(10, 40)
    return torch.autograd.grad(run(x).square().sum(), list(block.parameters()))


def same(left, right):
    return all(torch.equal(a, b) for a, b in zip(left, right, strict=True))


@pytest.mark.parametrize("fused", [False, True])
def test_weights_are_packed_once_for_each_step(block, device, fused):
    optimizer, x = torch.optim.AdamW(block.parameters(), 0.1, fused=fused), randn(device, 10, 40)
    for step in (1, 2, 3):
        for _ in range(2):
            block(x).sum().backward()
        assert block.up_proj.projections["weight"].version == step
        assert torch.equal(block(x), copy.deepcopy(block)(x))
        optimizer.step()


def test_a_repack_before_the_backward_pass_is_an_error(block, device):
    loss = block(randn(device, 10, 40)).sum()
    minite.sync(block)
    with pytest.raises(RuntimeError, match="repacked between"):
        loss.backward()


def test_siblings_share_their_outer_scale(block, device):
    x = randn(device, 10, 40)
    block(x)
    block.gate_proj.weight.detach().mul_(7)
    amax = block.gate_proj.weight.bfloat16().abs().max()
    exact = decoded(x, "row") @ decoded(block.up_proj.weight, "tensor", amax=amax).T
    assert error(block.up_proj(x), exact) < 0.004


def test_checkpointing_changes_nothing(block):
    run = lambda x: checkpoint(block, x, use_reentrant=False)  # noqa: E731
    assert same(gradients(block, run), gradients(block, block))


def test_compiling_breaks_no_graph_and_sees_new_weights(block):
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        for got, wanted in zip(gradients(block, compiled), gradients(block, block), strict=True):
            assert error(got, wanted) < 1e-5
        block.load_state_dict({name: 2 * value for name, value in block.state_dict().items()})


def test_copies_are_independent_and_dropped_layers_are_freed(block):
    expected = gradients(block, block)
    for twin in (copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert same(gradients(twin, twin), expected)
        assert not same(
            gradients(twin.cpu().bfloat16(), lambda x, twin=twin: twin(3 * x)),
            [e.cpu() for e in expected],
        )
        assert same(gradients(block, block), expected)
    layer = Linear(16, 16)
    layer(torch.ones(16))
    packed = weakref.ref(layer.projections["weight"])
    del layer
    assert packed() is None


def test_fsdp2_trains_as_one_process_does(tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    plain = minite.convert(nn.Sequential(Block(), nn.Linear(16, 8)), quiet=True)
    sharded, x = copy.deepcopy(plain), torch.randn(10, 40)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        for module in (sharded[0], sharded[1], sharded):
            fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
        histories = []
        for model in (plain, sharded):
            optimizer = torch.optim.SGD(model.parameters(), 0.05)
            histories.append([])
            for _ in range(3):
                histories[-1].append(model(x).square().sum())
                histories[-1][-1].backward()
                optimizer.step()
                optimizer.zero_grad()
    finally:
        torch.distributed.destroy_process_group()
    assert same(*histories) and histories[0][2] < histories[0][0]


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_a_transformers_model_converts_learns_and_comes_back(tiny_folder, device, family, capsys):
    model = AutoModelForCausalLM.from_pretrained(tiny_folder(family), dtype=torch.float32).to(
        device
    )
    tokens = torch.randint(300, (2, 24), device=device)
    parameters, before = dict(model.named_parameters()), model(tokens).logits
    assert minite.convert(model, "w4a8,keep_bf16=layers.0.self_attn") is model
    assert len(model.conversion.swapped) == (10 if family == "qwen2" else 6)
    assert "left lm_head: the head stays" in capsys.readouterr().err
    assert all(parameters.pop(name) is p for name, p in model.named_parameters()) and not parameters
    assert 0.02 < error(model(tokens).logits, before) < 0.4
    assert torch.equal(minite.convert(model, "bf16")(tokens).logits, before)

    optimizer, losses = torch.optim.AdamW(minite.convert(model).parameters(), 1e-3), []
    for _ in range(5):
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.7 * losses[0]


def test_the_report_gives_padding_and_reasons():
    model = nn.ModuleDict({"odd": nn.Linear(40, 8), "attention": nn.MultiheadAttention(16, 1)})
    report = minite.convert(model, quiet=True).conversion
    assert "padded from [8, 40] to [8, 48]" in report.swapped["odd"]
    assert "not plain torch.nn.Linear" in report.left["attention.out_proj"]


def test_layers_that_others_have_wrapped_are_left():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    model[0].forward = model[0].forward
    prune.random_unstructured(model[1], "weight", 0.5)
    left = minite.convert(model, quiet=True).conversion.left
    assert "replaced its forward" in left["0"] and "pruning" in left["1"]


def test_a_shallow_copy_leaves_the_original_working():
    layer, x = Linear(16, 16), torch.ones(16)
    expected = copy.copy(layer)(x)
    assert torch.equal(layer(x), expected)


def test_tensor_stats_counts_a_known_block():
    layer = Linear(16, 1, recipe="nvfp4,rule=max,activation_outer=static")
    layer.weight.data = torch.tensor([[6, 0.125, -0.125, 3] + [0.0] * 12])
    with minite.nn.calibrating(layer):
        layer(torch.ones(16))
    stats = minite.tensor_stats(layer, lambda: layer(torch.tensor([4.0] + [1.0] * 15)))[""]
    assert stats["weight"] == pytest.approx(((2 * 0.125**2 / 45.03125) ** 0.5, 2 / 16, 0, 6))
    assert stats["input"] == pytest.approx(((9 / 31) ** 0.5, 0, 1 / 16, 4))


@pytest.mark.parametrize(
    ("family", "recipe"), [("qwen3", "nvfp4"), ("qwen3_moe", "w4a8"), ("qwen3_moe", "fp8")]
)
def test_tensor_stats_of_both_kinds_of_model_agree(tiny_folder, family, recipe):
    tokens = list(range(60))
    ours = minite.Model.from_pretrained(tiny_folder(family), recipe)
    theirs = minite.convert(AutoModelForCausalLM.from_pretrained(ours.folder), recipe, quiet=True)
    left = minite.tensor_stats(ours, lambda: ours.log_probs([tokens], [[0]]))
    right = minite.tensor_stats(theirs, lambda: theirs(torch.tensor([tokens])))
    assert left.keys() == right.keys()
    for name, stats in left.items():
        low, high = (0.02, 0.03) if recipe == "fp8" else (0.08, 0.1)
        assert stats["weight"] == right[name]["weight"] and low < stats["weight"].error < high
        assert stats["input"].error == pytest.approx(right[name]["input"].error, rel=0.1)


def test_convert_leaves_peft_adapters_alone(tiny_folder):
    peft = pytest.importorskip("peft")
    base = AutoModelForCausalLM.from_pretrained(tiny_folder(tie_word_embeddings=False))
    options = peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj", "lm_head"])
    model = minite.convert(peft.get_peft_model(base, options), quiet=True)
    swapped = model.conversion.swapped
    assert len(swapped) == 14 and not any("lora_" in n or "lm_head" in n for n in swapped)
    attention = base.model.layers[0].self_attn
    assert type(attention.q_proj.lora_A["default"]) is nn.Linear
    assert attention.q_proj.base_layer in attention.k_proj.siblings
    model(torch.tensor([[5, 6, 7]])).logits.sum().backward()
    assert attention.q_proj.lora_B["default"].weight.grad.abs().sum() > 0
