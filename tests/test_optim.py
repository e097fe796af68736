import pytest
import torch

from minite.optim import ClippedAdamW, OptimOptions
from minite.quant import moments
from minite.support.errors import InputError


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("decay_all", [False, True])
def test_the_optimiser_is_torchs_adamw_after_clipping(offload, decay_all, device):
    ours = [torch.randn(size, device=device, requires_grad=True) for size in (5, (3, 100))]
    theirs = [parameter.detach().clone().requires_grad_() for parameter in ours]
    options = OptimOptions(lr=0.01, offload=offload, decay_norms_and_biases=decay_all)
    optimizer = ClippedAdamW(ours, options)
    groups = [{"params": theirs[:1], "weight_decay": 0.1 * decay_all}, {"params": theirs[1:]}]
    oracle = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.98), weight_decay=0.1)
    for scale in (1, 0.001, 30):
        for first, second in zip(ours, theirs, strict=True):
            first.grad = scale * torch.randn_like(first)
            second.grad = first.grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(theirs, 1.0).item()
        oracle.step()
        assert optimizer.step() == pytest.approx(norm)
    torch.testing.assert_close(ours, theirs)
    assert optimizer.moments(ours[0])["exp_avg"].is_cpu == (offload or device == "cpu")


def steps_taken(device, gradients, **options):
    parameter = torch.zeros(gradients.shape[1:], device=device, requires_grad=True)
    optimizer = ClippedAdamW([parameter], OptimOptions(lr=1, eps=1e-30, weight_decay=0, **options))
    for gradient in gradients.to(device):
        parameter.grad = gradient.clone()
        optimizer.step()
    return parameter.detach(), optimizer.moments(parameter)


@pytest.mark.parametrize("stored", ["fp32", "int8"])
def test_offloading_in_many_pieces_changes_no_bit(stored, device, monkeypatch):
    gradients = torch.randn(5, 70, 256)
    whole, kept = steps_taken(device, gradients, moments=stored)
    monkeypatch.setattr("minite.optim._PIECE_VALUES", 1024)
    pieced, offloaded = steps_taken(device, gradients, moments=stored, offload=True)
    assert torch.equal(pieced, whole)
    assert all(torch.equal(offloaded[kind], kept[kind].cpu()) for kind in kept)


@pytest.mark.parametrize("size", [1e-3, 1e-12])
def test_moments_in_bytes_follow_those_in_fp32(size, device):
    """Columns that share a scale differ a hundredfold, and one row never has a gradient."""
    gradients = size * (0.3 + torch.randn(200, 8, 256)) * 100 ** -torch.rand(256)
    gradients[:, 0] = 0
    exact, _ = steps_taken(device, gradients)
    ours, stored = steps_taken(device, gradients, moments="int8")
    assert (ours - exact).norm() < 0.04 * exact.norm() and not ours[0].any()
    assert sum(tensor.nbytes for tensor in stored.values()) == (2 + 8 / 128) * ours.numel()


def test_a_moment_in_bytes_decays_by_less_than_a_code_a_step(device):
    gradients = torch.zeros(400, 1, 128)
    gradients[:, :, 0], gradients[0, :, 1:] = 1e-3, 1e-2 * torch.rand(127)
    exact, ours = (
        moments.read(steps_taken(device, gradients, beta2=0.995, moments=kind)[1], device)[1]
        for kind in ("fp32", "int8")
    )
    assert ours[0, 1:].sum().item() == pytest.approx(exact[0, 1:].sum().item(), rel=0.05)


def test_moments_in_bytes_do_not_depend_on_pieces_or_offload(device, monkeypatch):
    gradients = torch.randn(3, 5, 2, 48)
    expected, _ = steps_taken(device, gradients, moments="int8")
    monkeypatch.setattr("minite.optim._PIECE_VALUES", 200)
    assert torch.equal(steps_taken(device, gradients, moments="int8", offload=True)[0], expected)


@pytest.mark.parametrize(
    ("schedule", "theirs", "floor"),
    [("linear", "polynomial", "lr_end"), ("cosine", "cosine_with_min_lr", "min_lr")],
)
def test_the_rate_falls_as_in_transformers(schedule, theirs, floor):
    from transformers import get_scheduler

    oracle = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    (factor,) = get_scheduler(theirs, oracle, 3, 12, {floor: 0.02}).lr_lambdas
    options = OptimOptions(0.1, warmup_steps=3, schedule=schedule, min_lr=0.02, total_steps=12)
    # The warm-up differs: no step of ours has a rate of 0.
    expected = [0.025, 0.05, 0.075, *(0.1 * factor(step) for step in range(3, 13)), 0.02]
    assert [options.lr_after(step) for step in range(14)] == pytest.approx(expected)


def test_a_schedule_needs_an_end_and_a_floor_below_the_rate():
    with pytest.raises(InputError, match="total_steps"):
        OptimOptions(schedule="cosine").lr_after(1)
    with pytest.raises(InputError, match="min_lr"):
        OptimOptions(lr=1e-6, min_lr=1e-5)


def test_settled_moments_leave_a_freed_block_whole(device):
    if device == "cpu":
        pytest.skip("the CPU's memory is in one piece")
    weights = [torch.ones(4096, 2048, device=device, requires_grad=one) for one in (True, False)]
    optimizer, size = ClippedAdamW(weights, OptimOptions()), 1 << 30
    torch.empty(size, dtype=torch.uint8, device=device)
    optimizer.settle()
    assert [weight in optimizer.state for weight in weights] == [True, False]
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - torch.cuda.memory_allocated() < size // 2
