import json

import pytest
import torch

import minite
from minite import Recipe
from minite._native import ops
from minite.quant.recipe import check_backward

UP = "model.layers.3.mlp.up_proj"


def test_python_text_and_yaml_say_the_same(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text(
        "base: w4a8\nkv_cache: fp8\nkeep_bf16: [layers.0]\n"
        "overrides:\n  down_proj: {activations: bf16}\n"
    )
    recipe = Recipe.named("w4a8").replace(
        kv_cache="fp8", keep_bf16=["layers.0"], overrides={"down_proj": {"activations": "bf16"}}
    )
    text = "w4a8,kv_cache=fp8,keep_bf16=layers.0,down_proj:activations=bf16"
    for spelling in (path, str(path), text, str(recipe), recipe.to_dict()):
        assert Recipe.resolve(spelling) == recipe


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("layers.3", True),
        ("*_proj", True),
        ("layers.[0-4].mlp", True),
        ("layers.33", False),
        ("proj", False),
    ],
)
def test_patterns_match_whole_parts_of_a_name(pattern, matches):
    assert Recipe(keep_bf16=[pattern]).policy_for(UP)["weights"] == ("bf16" if matches else "nvfp4")


def test_a_later_override_wins():
    assert (
        Recipe.resolve("nvfp4,mlp:rule=max,up_proj:rule=four_over_six").policy_for(UP)["rule"]
        == "four_over_six"
    )


def test_overrides_reach_the_models_layers(tiny_folder):
    recipe = "nvfp4,keep_bf16=layers.0,down_proj:activations=fp8"
    layers = minite.Model.from_pretrained(tiny_folder(), recipe).packed().linear_layers()
    names = ("0.mlp.down_proj", "1.mlp.down_proj", "1.mlp.up_proj")
    assert [layers[f"model.layers.{n}"]["activations"] for n in names] == ["bf16", "fp8", "nvfp4"]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("nvpf4", "Did you mean 'nvfp4'"),
        ("nvfp4,kv=fp8", "unknown recipe field 'kv'"),
        ("nvfp4,rule=best", "rule must be one of max, four_over_six, fp8_exact, got 'best'"),
        ("nvfp4,rule", "write field=value"),
        ("bf16,activations=nvfp4", "needs activations=bf16"),
        ("nvfp4,weight_block=2d,weight_outer=row", "needs weight_outer=tensor"),
        ("nvfp4,backend=vendor", "BF16 only"),
        ("nvfp4,backend=hopper", "backend must be one of auto, cpu, reference"),
        ("nvfp4,mlp:kv_cache=fp8", "cannot set 'kv_cache'"),
        ("nvfp4,keep_bf16=layers.9", "'layers.9' matches no layer"),
        ("nvfp4,keep_bf16=q_proj", "run as one GEMM"),
        ("nvfp4,lm_head:weights=nvfp4", "always run in BF16"),
        ("missing.yaml", "missing.yaml does not exist"),
        ({"rule": 3}, "rule must be text"),
    ],
)
def test_a_bad_recipe_is_named(tiny_folder, recipe, message):
    with pytest.raises(ValueError, match=message):
        minite.Model.from_pretrained(tiny_folder(), recipe)


def test_the_fast_recipe_is_its_two_fields_and_prints_as_them():
    spelt = "nvfp4,backward=fp8,kv_cache=fp8"
    fast = minite.Recipe.resolve("nvfp4-fast")
    assert fast == minite.Recipe.resolve(spelt) and str(fast) == spelt


def test_the_command_says_which_recipes_have_a_gap(cli):
    rows = json.loads(cli("recipes", "--json")[1])
    assert [row["name"] for row in rows if not row["zero_gap"]] == ["nvfp4-tensor"]
    status, table, _ = cli(
        "recipes", "w4a8", "bf16,backend=vendor", "w4a8,mlp:activation_outer=tensor"
    )
    assert status == 0 and table.count("no: ") == 2 and table.count("yes") == 1
    assert cli("recipes", "nvfp5")[0] == 2


def test_the_command_knows_the_back_ends_of_every_device(cli, device):
    names = {"hopper", "blackwell", *ops.backends(torch.device(device))}
    assert cli("recipes", *(f"nvfp4,backend={name}" for name in names))[0] == 0
    for recipe in ("nvfp4,backend=zzz", "nvfp4,mlp:backend=zzz"):
        status, table, errors = cli("recipes", recipe)
        assert (status, table, errors.count("\n")) == (2, "", 1) and "got 'zzz'" in errors


@pytest.mark.parametrize(("card", "grouped"), [((8, 6), False), ((8, 9), True), ((12, 0), True)])
def test_fp8_backward_is_refused_on_a_card_without_it(monkeypatch, card, grouped):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
    check_backward(UP, {"backward": "bf16"}, grouped, torch.device("cuda"))
    with pytest.raises(minite.InputError, match="Use backward=bf16"):
        check_backward(UP, {"backward": "fp8"}, grouped, torch.device("cuda"))


FILE = "# café\nbase: w4a8\nkv_cache: fp8\noverrides:\n  down_proj:\n    activations: bf16\n"
FORMS = {
    "windows": FILE.replace("\n", "\r\n").encode("cp1252"),
    "utf16": FILE.encode("utf-16-le"),
    "tabs": FILE.replace("  ", "\t").replace(": ", ":\t").encode(),
    "case": FILE.upper().replace("DOWN_PROJ", "down_proj").replace("KV_", "KV-").encode(),
    "empty list": (FILE + "keep_bf16:\n").encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them_read_alike(form, tmp_path):
    (tmp_path / "recipe.yaml").write_bytes(FORMS[form])
    wanted = Recipe.named("w4a8").replace(
        kv_cache="fp8", overrides={"down_proj": {"activations": "bf16"}}
    )
    assert Recipe.resolve(tmp_path / "recipe.yaml") == wanted
    assert Recipe.resolve("W4A8,KV-Cache=FP8,down_proj:activations=BF16") == wanted


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FILE + "kv_cache: bf16\n", "line 7: 'kv_cache' is given twice"),
        (FILE + "KV_CACHE: bf16\n", "'kv_cache' is given twice"),
        ("keep_bf16: &a [*a]\n", "nested more than 32"),
        ("", "must hold recipe fields"),
    ],
    ids=range(4),
)
def test_a_bad_file_is_named(content, message, tmp_path):
    (tmp_path / "recipe.yaml").write_text(content, "utf-8")
    with pytest.raises(minite.InputError, match=f"recipe.yaml.*{message}"):
        Recipe.resolve(tmp_path / "recipe.yaml")


def test_fp8_weights_bring_their_activations_and_row_scales():
    assert str(Recipe.resolve("nvfp4,weights=fp8")) == "fp8"
    mixed = Recipe.resolve("w4a16,weight_block=2d,mlp:weights=fp8")
    for recipe in (mixed, Recipe.named("fp8").everywhere(activations="bf16")):
        policy = recipe.policy_for(UP)
        fields = [policy[name] for name in ("activations", "weight_outer", "weight_block")]
        assert fields == ["fp8", "row", "1d"]
    with pytest.raises(minite.InputError, match="weights=fp8 needs activations=fp8, got"):
        Recipe.resolve("fp8,activations=bf16")


def test_fields_change_a_recipe_from_a_file(tmp_path):
    (tmp_path / "Spared.yaml").write_text("keep_bf16: [layers.0]")
    recipe = Recipe.resolve({"base": str(tmp_path / "Spared.yaml"), "kv_cache": "fp8"})
    assert recipe == Recipe(kv_cache="fp8", keep_bf16=("layers.0",))


def test_a_recipe_file_may_have_a_comma_in_its_path(tmp_path):
    path = tmp_path / "a,b=c" / "recipe.yaml"
    path.parent.mkdir()
    path.write_text("base: w4a8")
    assert Recipe.resolve(str(path)) == Recipe.named("w4a8")
