"""Starts a run and kills it, many times. Usage: kill_repeatedly.py KILLS KEY=VALUE...

It forks, so that torch is imported once, and computes nothing itself: OpenMP's threads do not
survive a fork.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

import torch._dynamo  # noqa: F401  (a run would import these late, and they are slow)
from transformers import AutoTokenizer, PreTrainedTokenizerFast  # noqa: F401

from minite.training.config import TrainConfig
from minite.training.loop import train


def appears_to_save(out):
    return any((out / "checkpoints").glob(".step-*[0-9].partial"))


def main():
    config = TrainConfig.load(None, [*sys.argv[2:], "steps=100000"])
    manifest = Path(config.out, "run.json")
    chance = random.Random(0)
    for attempt in range(int(sys.argv[1])):
        before = manifest.exists() and manifest.stat().st_mtime_ns
        if (child := os.fork()) == 0:
            train(config)
            os._exit(1)

        def wait_until(condition, child=child):
            while not condition():
                assert os.waitpid(child, os.WNOHANG) == (0, 0), "the run ended by itself"
                time.sleep(0.001)

        # A run writes its manifest once it has loaded.
        wait_until(lambda old=before: manifest.exists() and manifest.stat().st_mtime_ns != old)
        if attempt % 2:
            wait_until(lambda: appears_to_save(manifest.parent))
        if attempt % 4 == 3:
            wait_until(lambda: not appears_to_save(manifest.parent))
        time.sleep(chance.uniform(0, 0.01 if attempt % 2 else 0.2))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


if __name__ == "__main__":
    main()
