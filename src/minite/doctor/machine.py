"""The software and hardware that minite finds."""

import platform

import torch

from minite._native import recipes
from minite.support.build import VERSION


def describe_machine(device: torch.device) -> dict[str, str]:
    facts = {
        "minite": VERSION,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cpu": f"{platform.machine()}, {torch.get_num_threads()} threads",
        "instruction_sets": ", ".join(recipes.instruction_sets()),
        "gpus": "; ".join(map(_describe_gpu, range(torch.cuda.device_count()))) or "none",
        "device": str(device),
    }
    if torch.cuda.is_available():
        try:
            recipes.backends(torch.device("cuda"))
        except ValueError as reason:
            facts["gpus"] += f" (unused: {reason})"
    return facts


def _describe_gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"


def describe_backends(device: torch.device) -> dict[str, str]:
    """For each back end, in the order that `auto` tries them: how it runs W4A4, or why not.

    Experts get an entry of their own where they fare otherwise.
    """

    def state(name: str, **more: str) -> str:
        fields = {"weights": "nvfp4", "activations": "nvfp4", "backend": name, **more}
        try:
            return recipes.placement(fields, device).units
        except ValueError as refusal:
            return f"unavailable: {str(refusal).partition(f' {name}: ')[2]}"

    found = {}
    for name in recipes.backends(device):
        found[name] = state(name)
        if (experts := state(name, grouped="true")) != found[name]:
            found[f"{name}, experts"] = experts
    return found
