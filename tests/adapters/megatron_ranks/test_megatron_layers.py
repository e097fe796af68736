"""Single layers on two tensor-parallel ranks, against minite.nn's whole ones."""

import pytest
import torch
import torch.distributed as dist
from gpt import configure, error
from megatron.core.process_groups_config import ProcessGroupCollection
from torch.nn import functional

import minite
from minite.adapters import megatron as adapter
from minite.support.errors import InputError

SIZE = 64
COUNTS = [5, 0, 1, 10]
RECIPES = [
    "nvfp4",
    "nvfp4-tensor",
    "w4a8,backward=fp8",
    "w4a16",
    "fp8,backward=dequantized",
    "bf16",
    "nvfp4,backward=dequantized",
    "nvfp4,rule=four_over_six,weight_outer=row",
    "nvfp4,weight_block=2d,backward=nvfp4",
    "nvfp4,activation_outer=static",
]
# A sum of two ranks' BF16 results rounds three times, each by up to 2^-9. FP8 gradients take a
# scale from each rank's part, and NVFP4 ones are rounded at random.
ROUNDING = 6e-3
GRADIENT_ERROR = {"fp8": 0.06, "nvfp4": 0.3}
LAYERS = {
    "column": adapter.ColumnParallelLinear,
    "norm": adapter.NormColumnParallelLinear,
    "row": adapter.RowParallelLinear,
    "column experts": adapter.ColumnParallelGroupedLinear,
    "row experts": adapter.RowParallelGroupedLinear,
}


def own(tensor, axis):
    return tensor if axis is None else tensor.chunk(2, axis)[dist.get_rank()]


def uneven(*shape):
    """The largest values of rows, and of the whole, lie now with one rank, now with the other."""
    return (torch.randn(shape) * torch.randn(shape).exp()).bfloat16()


def sharded(kind, recipe, size=SIZE, bias=False, **settings):
    config = configure(tp=2, etp=2, **settings)
    given = {"config": config, "init_method": config.init_method, "bias": bias, "recipe": recipe}
    if "experts" in kind:
        groups = ProcessGroupCollection.use_mpu_process_groups()
        given |= {"pg_collection": groups, "is_expert": True, "skip_bias_add": "row" in kind}
        return LAYERS[kind](len(COUNTS), size, size, **given)
    if kind == "row":
        given["input_is_parallel"] = True
    return LAYERS[kind](size, size, skip_bias_add=False, **given)


class Pair:
    """A layer over both ranks, and the same layer whole."""

    def __init__(self, kind, recipe, weight=None, sequence_parallel=False):
        self.experts, self.axis = "experts" in kind, -1 if "row" in kind else -2
        has_bias = kind == "column"
        self.part = sharded(kind, recipe, bias=has_bias, sequence_parallel=sequence_parallel)
        options = {"dtype": torch.bfloat16, "recipe": recipe}
        if self.experts:
            self.whole = minite.nn.GroupedLinear(len(COUNTS), SIZE, SIZE, **options)
            self.matrices = [self.part.get_parameter(f"weight{e}") for e in range(len(COUNTS))]
        else:
            make = minite.nn.NormLinear if kind == "norm" else minite.nn.Linear
            self.whole, self.matrices = make(SIZE, SIZE, has_bias, **options), [self.part.weight]
        with torch.no_grad():
            self.whole.weight[:] = uneven(*self.whole.weight.shape) if weight is None else weight
            wholes = self.whole.weight.view(-1, SIZE, SIZE)
            for matrix, values in zip(self.matrices, wholes, strict=True):
                matrix[:] = own(values, self.axis)
            if has_bias:
                self.part.bias[:] = own(self.whole.bias, 0)
            if kind == "norm":
                self.part.layer_norm_weight[:] = self.whole.norm_weight.normal_(1, 0.2)
        sequence = 0 if sequence_parallel else None
        self.cuts = (-1, sequence) if "row" in kind else (sequence, -1)
        self.x = uneven(sum(COUNTS), SIZE) if self.experts else uneven(8, 2, SIZE)
        self.own_x = own(self.x, self.cuts[0]).clone().requires_grad_()
        self.x.requires_grad_()
        if "static" in recipe:
            with minite.nn.calibrating(self.part), minite.nn.calibrating(self.whole):
                self.outputs()

    def outputs(self):
        counts = [COUNTS] if self.experts else []
        out, whole = self.part(self.own_x, *counts)[0], self.whole(self.x, *counts)
        if self.experts and self.axis == -1:  # as the token dispatcher would
            out = out + (added(out) - out).detach()
        return out, own(whole, self.cuts[1]), whole


def added(tensor):
    total = tensor.detach().to(torch.float32, copy=True)
    dist.all_reduce(total)
    return total


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", [*LAYERS, "column sequence", "norm sequence", "row sequence"])
def test_a_sharded_layer_is_the_whole_one(kind, recipe):
    pair = Pair(kind.removesuffix(" sequence"), recipe, sequence_parallel="sequence" in kind)
    out, wanted, whole = pair.outputs()
    assert error(out, wanted) < ROUNDING if "row" in kind else out.equal(wanted)

    if recipe != "bf16":
        ours, theirs = (one.projections["weight"].core.unpack() for one in (pair.part, pair.whole))
        for found, right, width in zip(ours, theirs, (True, True, False), strict=True):
            right = right.view(len(pair.matrices), SIZE, right[0].numel())
            right = own(right, pair.axis if width or pair.axis == -2 else None)
            assert found.flatten().equal(right.flatten())

    grad = uneven(*whole.shape)
    whole.backward(grad)
    out.backward(own(grad, pair.cuts[1]).to(out.dtype))
    limit = GRADIENT_ERROR.get(minite.Recipe.resolve(recipe).backward, ROUNDING)
    grad_x = added(pair.own_x.grad) if kind == "column experts" else pair.own_x.grad
    assert error(grad_x, own(pair.x.grad, pair.cuts[0])) < limit
    grads = torch.stack([matrix.grad for matrix in pair.matrices]).squeeze(0)
    assert error(grads, own(pair.whole.weight.grad, pair.axis)) < limit
    if kind in ("column", "column sequence"):
        assert pair.part.bias.grad.equal(own(pair.whole.bias.grad, 0))
    if "norm" in kind:
        gain = pair.part.layer_norm_weight
        total = added(gain.grad) if gain.sequence_parallel else gain.grad
        assert error(total, pair.whole.norm_weight.grad) < limit


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", ["row", "row experts"])
def test_split_rows_of_activations_get_the_whole_rows_codes(kind, recipe):
    """Through an identity, each output is one quantised input, to which the other rank adds 0."""
    out, wanted, _ = Pair(kind, recipe, torch.eye(SIZE)).outputs()
    assert out.float().equal(wanted.float())


def test_nan_on_one_rank_spoils_its_row_alone():
    pair = Pair("row", "nvfp4")
    with torch.no_grad():
        pair.own_x[3, 1, 0] = torch.nan if dist.get_rank() else 1.0
    assert pair.outputs()[0].isnan().any(-1).nonzero().tolist() == [[3, 1]]


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
def test_other_norms_run_before_the_product(normalization, centred):
    settings = {"normalization": normalization, "layernorm_zero_centered_gamma": centred}
    layer, x = sharded("norm", "bf16", **settings), uneven(8, 2, SIZE) + 1
    norm = functional.layer_norm if normalization == "LayerNorm" else functional.rms_norm
    wanted = norm(x.float(), [SIZE], eps=1e-6) @ layer.weight.float().T
    out = layer(x)[0]
    assert error(out, wanted) < ROUNDING
    out.sum().backward()
    gain = layer.layer_norm_weight.grad
    assert gain.any() and added(gain).equal(2 * gain.float())


def test_experts_add_or_return_their_biases():
    first, second = (sharded(f"{kind} experts", "nvfp4", bias=True) for kind in ("column", "row"))
    with torch.no_grad():
        for index in range(len(COUNTS)):
            first.get_parameter(f"bias{index}").fill_(index)
    out, none = first(torch.zeros(sum(COUNTS), SIZE), COUNTS)
    assert none is None and out[:, 0].tolist() == [0] * 5 + [2] + [3] * 10
    assert second(out, COUNTS)[1][3] is second.bias3


def test_experts_without_any_rows_get_zero_gradients():
    layer = sharded("row experts", "nvfp4")
    layer(torch.zeros(0, SIZE // 2, requires_grad=True), [0] * 4)[0].sum().backward()
    assert not layer.weight2.grad.any()


def test_a_frozen_weight_passes_gradients_on():
    pair = Pair("norm", "nvfp4", sequence_parallel=True)
    pair.part.weight.requires_grad_(False)
    out, _, whole = pair.outputs()
    (out.sum() + whole.sum()).backward()
    assert pair.part.weight.grad is None and error(pair.own_x.grad, own(pair.x.grad, 0)) < ROUNDING


def test_a_weight_that_moves_on_one_rank_starts_no_collective():
    pair = Pair("column", "nvfp4")
    before = pair.outputs()[0]
    if dist.get_rank():
        pair.part.weight.data = pair.part.weight.data.clone()
    assert not pair.part.stale and pair.outputs()[0].equal(before)


def test_bad_input_is_refused():
    with pytest.raises(InputError, match="has 24 input features, which cuts through a block"):
        sharded("row", "nvfp4", size=48)
    with pytest.raises(InputError, match="has 24 output features"):
        sharded("column", "nvfp4,weight_block=2d", size=48)
    with pytest.raises(InputError, match=r"counts must be 4 numbers .* got \[1, 1, 1, 1\]"):
        sharded("column experts", "nvfp4")(torch.zeros(5, SIZE), [1] * 4)
    layer = sharded("column", "nvfp4")
    with pytest.raises(InputError, match="packs its own weight"):
        layer(torch.zeros(1, 1, SIZE), weight=layer.weight.clone())
    out = layer(torch.zeros(1, 1, SIZE))[0]
    layer.sync()
    with pytest.raises(RuntimeError, match="repacked between"):
        out.sum().backward()
    layer.config.cuda_graph_impl = "local"
    with pytest.raises(InputError, match="CUDA graphs"):
        layer.configure("layer", layer.recipe)
