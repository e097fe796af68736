"""Ministral: the name under which transformers saves a Mistral that lists its sliding layers."""

from minite.model.families import mistral

ARCHITECTURE = "MinistralForCausalLM"
DEFAULTS, settings = mistral.DEFAULTS, mistral.settings
