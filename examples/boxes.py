"""A game of two turns: pick one box, and then give the code on the note in it.

    python examples/boxes.py runs/boxes [key=value ...]

The prompt says nothing of the code, so no first turn can win. Validation has codes of its own.
"""

import json
import random
import re
import sys
from pathlib import Path

COLOURS = ("red", "green", "blue", "white", "black", "yellow")
SETTINGS = (
    "model.path=HuggingFaceTB/SmolLM2-135M-Instruct",
    "data.system_prompt=Answer in one word.",
    f"rollout.environment={Path(__file__).resolve()}:Boxes",
    *("rollout.max_turns=2", "rollout.max_turn_tokens=6", "rollout.max_new_tokens=64"),
    *("rollout.prompts=4", "rollout.n=8", "rollout.temperature=0.8"),
    *("steps=20", "optim.lr=2e-5", "save_every=0", "keep_checkpoints=1"),
)


class Boxes:
    def reset(self, boxes: list[str], code: int, **row: object) -> str:
        self._boxes, self._code = boxes, code
        self._opened = self._won = False
        return f"Pick a box: {' or '.join(boxes)}?"

    def respond(self, messages: list[dict[str, str]]) -> str | None:
        said = messages[-1]["content"].lower()
        if self._opened:
            self._won = re.findall(r"\d+", said)[-1:] == [str(self._code)]
            return None
        self._opened = sum(box in said for box in self._boxes) == 1
        return f"A note: the code is {self._code}. What is the code?" if self._opened else None

    def get_reward(self) -> dict[str, float]:
        return {"score": 0.2 * self._opened + 0.8 * self._won, "acc": self._won}


def main(out: str, *overrides: str) -> dict[str, object]:
    from minite.training.config import TrainConfig
    from minite.training.loop import train

    draw = random.Random(0)
    codes = draw.sample(range(11, 100), 89)
    files = Path(f"{out}-data/train.jsonl"), Path(f"{out}-data/test.jsonl")
    files[0].parent.mkdir(parents=True, exist_ok=True)
    for file, part in zip(files, (codes[32:], codes[:32]), strict=True):
        rows = ({"boxes": draw.sample(COLOURS, 2), "code": code} for code in part * 2)
        file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    paths = f"out={out}", f"data.path={files[0]}", f"eval.path={files[1]}"
    return train(TrainConfig.load(None, [*SETTINGS, *paths, *overrides]))


if __name__ == "__main__":
    print(main(*sys.argv[1:] or ["runs/boxes"]))
