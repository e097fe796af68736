"""The decoder-only model: its configuration, its files and its master weights."""

from minite.model.config import SHAPES, ModelConfig
from minite.model.model import Model, Scores, parameter_shapes

__all__ = ["SHAPES", "Model", "ModelConfig", "Scores", "parameter_shapes"]
