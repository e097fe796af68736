"""`minite verify` names each planted fault, with and without minite's own notes on the export."""

import json
import re
import shutil

import pytest
import torch
from exports import LAYOUTS, rewrite, static_scales, tensors_in

import minite
from minite.model.layouts import LAYOUTS as NAMES

ATTENTION = "model.layers.1.self_attn"
Q, K, V, OUT = (f"{ATTENTION}.{part}_proj" for part in "qkvo")
GATE, UP = (f"model.layers.0.mlp.{part}_proj" for part in ("gate", "up"))


def swizzled(scales):
    """By the byte offsets of cuBLASLt's layout."""
    rows, columns = scales.shape
    padded = -(-rows // 128) * 128, -(-columns // 4) * 4
    r, c = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    offsets = (r // 128 * (padded[1] // 4) + c // 4) * 512 + r % 32 * 16 + r // 32 % 4 * 4 + c % 4
    result = torch.zeros(padded, dtype=torch.uint8)
    result.view(-1)[offsets] = scales.view(torch.uint8)
    return result.view(scales.dtype)


def split_again(tensors, names, layers, reorder):
    changes = {}
    for part in (names.codes, "weight_scale"):
        parts = [tensors[f"{layer}.{part}"] for layer in layers]
        rows = reorder(torch.cat([one.view(torch.uint8) for one in parts])).view(parts[0].dtype)
        pieces = rows.split([len(one) for one in parts])
        changes |= {f"{layer}.{part}": piece for layer, piece in zip(layers, pieces, strict=True)}
    return changes


def by_head(rows):
    """As if q, k and v had been interleaved by key-value head."""
    q, k, v = (part.unflatten(0, (2, -1)) for part in rows.split([256, 128, 128]))
    return torch.cat([q, k, v], 1).flatten(0, 1)


def rescaled(tensors, names, layer, keep_values):
    changes = {f"{layer}.weight_scale": (tensors[f"{layer}.weight_scale"].float() / 2)}
    changes = {name: value.to(torch.float8_e4m3fn) for name, value in changes.items()}
    outer = f"{layer}.{names.outer_scale}"
    return changes | {outer: tensors[outer] * (0.5 if names.divides else 2) ** keep_values}


def changed(layer, part, change):
    def plant(tensors, names):
        name = f"{layer}.{getattr(names, part, part)}"
        return {name: change(tensors[name])}

    return plant


def with_nan(scales):
    scales = scales.clone()
    scales.view(torch.uint8)[3, 2] = 0x7F
    return scales


FAULTS = {
    "q/k/v interleaved": (lambda t, n: split_again(t, n, [Q, K, V], by_head), Q, "split wrongly"),
    "gate/up swapped": (
        lambda t, n: split_again(t, n, [GATE, UP], lambda rows: rows.roll(272, 0)),
        GATE,
        "up_proj: the fused layer was split wrongly",
    ),
    "uneven split": (changed(K, "codes", lambda c: c[:64]), K, "split wrongly"),
    "unshared scales": (lambda t, n: rescaled(t, n, V, True), Q, "unshared scales"),
    "forced scale": (
        lambda t, n: rescaled(t, n, UP, False),
        UP,
        "0.49.* times.*unshared|0.5 times",
    ),
    "reciprocal": (changed(OUT, "outer_scale", torch.reciprocal), OUT, "reciprocal"),
    "reciprocal input": (changed(OUT, "input_scale", torch.reciprocal), OUT, "reciprocal"),
    "nibbles": (changed(V, "codes", lambda c: c << 4 | c >> 4), V, "swapped nibbles"),
    "swizzled": (changed(OUT, "weight_scale", swizzled), OUT, "swizzled"),
    "swizzled and padded": (changed(UP, "weight_scale", swizzled), UP, "swizzled"),
    "no block scales": (changed(K, "weight_scale", lambda _: None), K, "missing"),
    "no outer scale": (changed(K, "outer_scale", lambda _: None), K, "missing"),
    "no input scale": (changed(UP, "input_scale", lambda _: None), UP, "missing"),
    "NaN block scale": (changed(Q, "weight_scale", with_nan), Q, "invalid"),
    "zero outer scale": (changed(Q, "outer_scale", torch.zeros_like), Q, "invalid"),
    "other norm": (changed("model.norm", "weight", lambda w: w * 2), "model.norm", "differs"),
}


@pytest.fixture(scope="module", params=LAYOUTS)
def sound(request, tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    minite.export(tiny_folder(), folder, request.param, input_amax=static_scales(tiny_folder()))
    return folder, NAMES[request.param]


@pytest.fixture(params=["own", "foreign"])
def copy(request, sound, tmp_path):
    folder = shutil.copytree(sound[0], tmp_path / "copy")
    if request.param == "foreign":
        (folder / "minite.json").unlink()
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_sound_export_passes(cli, tiny_folder, copy):
    status, printed, _ = cli("verify", copy, "--against", tiny_folder(), "--json")
    verdict = json.loads(printed)
    assert status == 0 and verdict["exact"] == (copy / "minite.json").exists()
    assert 0.05 < verdict["worst_error"] < 0.12 and 0 < verdict["kl"] < 0.1


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(cli, tiny_folder, sound, copy, fault):
    plant, layer, cause = FAULTS[fault]
    rewrite(copy, plant(tensors_in(copy), sound[1]))
    status, printed, _ = cli("verify", copy, "--against", tiny_folder())
    assert status == 1 and re.search(f"^fault: {layer}.*({cause})", printed), printed
    assert len(printed.splitlines()) <= 3


def test_a_lost_head_is_named(tiny_folder, copy):
    (fault,) = minite.verify(copy, tiny_folder(tie_word_embeddings=False)).faults
    assert fault.tensor == "lm_head.weight" and "lost" in fault.cause
    edit_config(copy, tie_word_embeddings=False)
    (fault,) = minite.verify(copy, tiny_folder()).faults
    assert fault.tensor == "lm_head.weight" and "tied head was lost" in fault.cause


def test_another_rope_base_is_named(tiny_folder, copy):
    edit_config(copy, rope_theta=1e6)
    (fault,) = minite.verify(copy, tiny_folder()).faults
    assert fault.tensor == "config.json" and "rope" in fault.cause


def test_one_wrong_code_in_an_own_export_is_found(tiny_folder, sound, tmp_path):
    folder, name = shutil.copytree(sound[0], tmp_path / "copy"), f"{V}.{sound[1].codes}"
    codes = tensors_in(folder)[name].clone()
    codes[5, 5] ^= 1
    rewrite(folder, {name: codes})
    assert [fault.tensor for fault in minite.verify(folder, tiny_folder()).faults] == [name]


def test_a_cut_file_is_bad_input(cli, tiny_folder, copy):
    file = copy / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    status, _, error = cli("verify", copy, "--against", tiny_folder())
    assert status == 2 and str(file) in error
