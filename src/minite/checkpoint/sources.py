"""Finds the weights behind a name that may be a model or a training run."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from minite.data.examples import DataOptions
from minite.errors import InputError
from minite.model.files import find_folder
from minite.recipe import Recipe
from minite.training.folder import RunFolder


@dataclass(frozen=True)
class Source:
    """A model's folder and, if it comes from a run, the run's recipe and prompts."""

    folder: Path
    recipe: Recipe | None = None
    data: DataOptions | None = None

    @classmethod
    def find(cls, model: str | os.PathLike[str]) -> Self:
        folder = find_folder(model)
        run = RunFolder(folder)
        manifest = run.read_manifest()
        if manifest is None:
            return cls(folder)
        if not run.model.is_dir():
            raise InputError(
                f"the run in {folder} has not ended, so it has no model yet. To end it at its last "
                "checkpoint, run `minite train` again with steps= that checkpoint's step"
            )
        try:
            settings = manifest["config"]
            return cls(
                run.model, Recipe.resolve(settings["recipe"]), DataOptions(**settings["data"])
            )
        except (KeyError, TypeError):
            raise InputError(f"the record of the run in {folder} is damaged") from None
