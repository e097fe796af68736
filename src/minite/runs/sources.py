"""Finds the weights behind a name that may be a model or a training run."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from minite.data.examples import DataOptions
from minite.data.hub import is_dataset
from minite.model.files import find_folder
from minite.quant.recipe import Recipe
from minite.runs.folder import RunFolder
from minite.support.errors import InputError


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
        try:
            settings = manifest["config"]
            steps, recipe, data = (
                settings["steps"],
                settings["recipe"],
                DataOptions(**settings["data"]),
            )
        except (KeyError, TypeError):
            raise InputError(f"the record of the run in {folder} is damaged") from None
        # A run that was extended keeps the model of its earlier end until it ends again.
        done = max((line["step"] for line in run.read("metrics")), default=steps)
        if not run.model.is_dir() or done != steps:
            older = f", or give {run.model} for the weights of its earlier end" * run.model.is_dir()
            raise InputError(
                f"the run in {folder} has not ended. Run `minite train` again, with steps= its "
                f"last checkpoint's step to end it there{older}"
            )
        return cls(run.model, Recipe.resolve(recipe), data)

    def prompts(self) -> DataOptions | None:
        """The run's data, which may have moved since, or be named relative to another folder."""
        if self.data and not (
            is_dataset(self.data.path) or Path(self.data.path).expanduser().exists()
        ):
            raise InputError(
                f"the run's prompts are not at {self.data.path}: give them with --data"
            )
        return self.data
