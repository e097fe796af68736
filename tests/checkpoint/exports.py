"""Reading and editing exports. Values are decoded here by the format's definition."""

import shutil

import torch
from safetensors.torch import load_file, save_file

import minite

LAYOUTS = ["modelopt", "compressed-tensors"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def static_scales(folder):
    model = minite.Model.from_pretrained(folder, "nvfp4,activation_outer=static")
    model.calibrate([[*range(3, 60)]])
    return model.input_amax


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def rewrite(folder, changes):
    """A change to None drops the tensor."""
    tensors = {k: v.clone() for k, v in (tensors_in(folder) | changes).items() if v is not None}
    save_file(tensors, folder / "model.safetensors")


def decode(tensors, layer):
    codes = tensors.get(f"{layer}.weight_packed", tensors.get(f"{layer}.weight"))
    values = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()]
    values = values * tensors[f"{layer}.weight_scale"].float().repeat_interleave(16, 1)
    if f"{layer}.weight_scale_2" in tensors:
        return values * tensors[f"{layer}.weight_scale_2"]
    return values / tensors[f"{layer}.weight_global_scale"]


def edited_copy(source, folder, changes):
    shutil.copytree(source, folder)
    rewrite(folder, changes)
    return folder
