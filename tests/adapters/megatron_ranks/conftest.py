"""`make test-megatron` runs this folder in two ranks at once. Plain `pytest` passes it by."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

if os.environ.get("WORLD_SIZE") == "2":
    sys.path.append(str(Path(__file__).parents[1]))
    import megatron_on_cpu

    megatron_on_cpu.install()
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
else:
    collect_ignore_glob = ["*.py"]


@pytest.fixture(scope="session")
def common(tmp_path_factory):
    """A folder that both ranks share."""
    box = [tmp_path_factory.mktemp("common")]
    dist.broadcast_object_list(box, 0)
    yield box[0]
    dist.barrier()
