"""How much room there is for a KV cache."""

import re
from pathlib import Path

import torch

from minite.model.store import device_memory


def free_memory(device: torch.device) -> int:
    """Bytes that new tensors on the device could take."""
    if device.type != "cuda":
        facts = Path("/proc/meminfo").read_text()
        return 1024 * int(re.findall(r"MemAvailable:\s*(\d+)", facts)[0])
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    allowed = device_memory(device) - torch.cuda.memory_allocated(device)
    return min(torch.cuda.mem_get_info(device)[0] + cached, allowed)
