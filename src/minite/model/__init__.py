"""The decoder-only model: its configuration, its files and its master weights."""

from minite.model.config import ModelConfig
from minite.model.lora import LoraOptions
from minite.model.model import Model
from minite.model.scoring import Scores
from minite.model.shapes import SHAPES
from minite.model.store import parameter_shapes

__all__ = ["SHAPES", "LoraOptions", "Model", "ModelConfig", "Scores", "parameter_shapes"]
