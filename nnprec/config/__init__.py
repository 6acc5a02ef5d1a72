"""The YAML file's keys as types. The JSON Schema is generated from them."""

from nnprec.config.budget import BudgetConfig, Limits
from nnprec.config.file import Config, read_config
from nnprec.config.input import InputConfig
from nnprec.config.precision import PrecisionConfig

__all__ = ["BudgetConfig", "Config", "InputConfig", "Limits", "PrecisionConfig", "read_config"]
