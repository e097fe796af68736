"""A run's folder: its lock, its record of the settings and its logs. See docs/runs.md."""

import fcntl
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from minite.support.atomic import delete, flush, replacing, writing
from minite.support.errors import InputError
from minite.support.json_values import json_safe

FORMAT_VERSION = 2
LOGS = ("metrics", "eval", "eval_answers", "samples")
_CONTENTS = (
    "checkpoints",
    "best",
    "model",
    "warm_start",
    "lora_base",
    "tensorboard",
    *(f"{log}.jsonl" for log in LOGS),
)


def read_versioned(file: Path, damage: Callable[[str], InputError] = InputError) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
        is_newer = content["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise damage(f"{file} is damaged, or was not written by minite") from error
    if is_newer:
        raise InputError(
            f"{file} has format version {content['format_version']}, and this minite reads up to "
            f"version {FORMAT_VERSION}. Upgrade minite."
        )
    return content


def write_versioned(file: Path, content: dict[str, Any]) -> None:
    with replacing(file) as draft:
        draft.write_text(json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.model = self.path / "model"
        self.warm_start = self.path / "warm_start"
        self.base = self.path / "lora_base"
        self.checkpoints = self.path / "checkpoints"
        self.best = self.path / "best"
        self._manifest = self.path / "run.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder this process's own. The kernel lifts the lock however it ends."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"out={self.path} is a file, not a folder")
        foreign = [name for name in _CONTENTS if (self.path / name).exists()]
        if foreign and not self._manifest.exists():
            raise InputError(
                f"out={self.path} holds '{foreign[0]}' but is not a run's folder. Choose another."
            )
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("w")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another process is training in {self.path}. Stop it, or choose another out."
                ) from None
            for leftover in self.checkpoints.glob(".*.partial"):
                delete(leftover)
            yield

    def owns_model(self, folder: Path) -> bool:
        return folder == self.model and self._manifest.exists()

    def read_manifest(self) -> dict[str, Any] | None:
        return read_versioned(self._manifest) if self._manifest.exists() else None

    def write_manifest(self, content: dict[str, Any]) -> None:
        write_versioned(self._manifest, content)

    def append(self, log: str, *lines: dict[str, Any]) -> None:
        with writing(self._log(log)), self._log(log).open("a") as file:
            file.writelines(json.dumps(json_safe(line)) + "\n" for line in lines)

    def read(self, log: str) -> Iterator[dict[str, Any]]:
        return (line for line, _ in self._whole_lines(log))

    def flush_logs(self) -> None:
        for file in filter(Path.exists, map(self._log, LOGS)):
            with writing(file):
                flush(file)

    def rewind_logs(self, step: int) -> None:
        """Drops the lines of later steps, which are about to run again, and a torn last line."""
        for log in LOGS:
            if self._log(log).exists():
                kept = sum(size for line, size in self._whole_lines(log) if line["step"] <= step)
                os.truncate(self._log(log), kept)

    def copy_logs(self, other: "RunFolder", step: int) -> None:
        """Takes over another run's lines up to a step."""
        for log in LOGS:
            with writing(self._log(log)), self._log(log).open("w") as file:
                file.writelines(json.dumps(x) + "\n" for x in other.read(log) if x["step"] <= step)

    def _log(self, log: str) -> Path:
        return self.path / f"{log}.jsonl"

    def _whole_lines(self, log: str) -> Iterator[tuple[dict[str, Any], int]]:
        """Each line with its size in bytes, up to the first that a crash left unfinished."""
        if not self._log(log).exists():
            return
        with self._log(log).open("rb") as file:
            for text in file:
                try:
                    line = json.loads(text)
                except ValueError:
                    return
                if not (text.endswith(b"\n") and isinstance(line, dict) and "step" in line):
                    return
                yield line, len(text)
