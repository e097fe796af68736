"""Finds the weights behind a name that may be a model, a training run or one of its checkpoints."""

import atexit
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from minite.data.examples import DataOptions
from minite.data.hub import is_dataset
from minite.model import files
from minite.quant.recipe import Recipe
from minite.runs import holds
from minite.runs.checkpoints import STATE, WEIGHT, Saved, find_checkpoints, is_checkpoint, run_of
from minite.runs.folder import RunFolder
from minite.support.atomic import replacing, writing
from minite.support.errors import InputError


@dataclass(frozen=True)
class Source:
    """A model's folder and, if it comes from a run, the run's recipe and prompts."""

    folder: Path
    recipe: Recipe | None = None
    data: DataOptions | None = None
    stop_tokens: tuple[int | str, ...] = ()
    rollout: dict[str, Any] = field(default_factory=dict)
    """The run's `rollout.*` settings."""

    @classmethod
    def find(cls, model: str | os.PathLike[str]) -> Self:
        """A run stands for its final model or, until it has ended, its last checkpoint."""
        folder = files.find_folder(model)
        if folder.is_symlink() and is_checkpoint(folder):
            folder = folder.resolve()  # `best` may move on between two reads.
        run = run_of(folder) if is_checkpoint(folder) else RunFolder(folder)
        manifest = run.read_manifest()
        if manifest is None:
            return cls(_as_model(Saved(folder), run, None) if is_checkpoint(folder) else folder)
        try:
            settings = manifest["config"]
            recipe = Recipe.resolve(manifest.get("recipe", settings["recipe"]))
            data = DataOptions(**settings["data"])
            rollout = settings.get("rollout", {})
            stops = tuple(rollout.get("stop_tokens", ()))
            start, has_ended = settings["model"]["path"], _has_ended(run, manifest)
        except (KeyError, TypeError):
            raise InputError(f"the record of the run in {run.path} is damaged") from None
        if not is_checkpoint(folder):
            if has_ended:
                return cls(run.model, recipe, data, stops, rollout)
            folder = last_checkpoint(run)
            print(f"the run in {run.path} has not ended: using {folder}", file=sys.stderr)
        return cls(_as_model(Saved(folder), run, start), recipe, data, stops, rollout)

    @property
    def is_of_run(self) -> bool:
        """Whether a run may yet delete or replace the folder."""
        folder = self.folder.resolve()
        return bool(self.recipe) or RunFolder(folder.parent).owns_model(folder)

    def keep_in(self, target: Path) -> None:
        """Copies the model's files. Hard links take no room, and no run writes into a file."""
        with replacing(target) as draft:
            for file in self.folder.rglob("*"):
                if file.is_dir() or file.name == STATE or file.match("tensors-*"):
                    continue
                copy = draft / file.relative_to(self.folder)
                copy.parent.mkdir(parents=True, exist_ok=True)
                try:
                    copy.hardlink_to(file.resolve())
                except OSError:  # Another file system, or one without links.
                    shutil.copyfile(file, copy)

    def prompts(self) -> DataOptions | None:
        """The run's data, which may have moved since, or be named relative to another folder."""
        for source, _ in self.data.sources() if self.data else ():
            if not (is_dataset(source.path) or Path(source.path).expanduser().exists()):
                raise InputError(
                    f"the run's prompts are not at {source.path}: give them with --data"
                )
        return self.data


def local_source(name: str) -> Source | None:
    """None for a name on the hub, which is not downloaded."""
    return Source.find(name) if Path(name).expanduser().is_dir() else None


def local_model(name: str) -> str | Path:
    """The model's folder behind a local path, or else the name."""
    return source.folder if (source := local_source(name)) else name


def last_checkpoint(run: RunFolder) -> Path:
    if checkpoints := find_checkpoints(run):
        return checkpoints[-1]
    older = f" {run.model} has the weights with which it last ended." * run.model.is_dir()
    raise InputError(
        f"the run in {run.path} has no checkpoint. A run saves one every `save_every` steps, and "
        f"when it is stopped.{older}"
    )


def _has_ended(run: RunFolder, manifest: dict[str, Any]) -> bool:
    """A run that was extended keeps the model of its earlier end until it ends again."""
    if manifest["format_version"] > 1:
        return manifest["ended"] and run.model.is_dir()
    steps = manifest["config"]["steps"]
    done = max((line["step"] for line in run.read("metrics")), default=steps)
    return done == steps and run.model.is_dir()


def _as_model(saved: Saved, run: RunFolder, start: str | None) -> Path:
    """Version 1 kept no config or tokenizer, so its model is put together in a temporary folder."""
    holds.hold(saved.path)
    saved.verify(model_only=True)
    if saved.is_model:
        return saved.path
    if run.model.is_dir():
        like = run.model
    elif start:
        like = files.find_folder(local_model(start), weights=False)
    else:
        raise InputError(f"{saved.path} has no config or tokenizer: put it back in its run")
    names = [name for name in saved.names if name.startswith(WEIGHT)]
    if not names:
        raise InputError(f"the checkpoint {saved.path} is damaged: it has no weights")
    folder = Path(tempfile.mkdtemp(prefix=f"minite-{saved.path.name}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    weights = {name.removeprefix(WEIGHT): saved.read(name).bfloat16() for name in names}
    with writing(folder):
        files.write_folder(folder, files.read_config(like), weights, "5GB")
    return folder
