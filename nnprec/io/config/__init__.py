"""The YAML file's keys as types. The JSON Schema is generated from them."""

from nnprec.io.config.budget import BudgetConfig, Limits
from nnprec.io.config.file import Config, read_config
from nnprec.io.config.input import InputConfig
from nnprec.io.config.precision import PrecisionConfig

__all__ = ["BudgetConfig", "Config", "InputConfig", "Limits", "PrecisionConfig", "read_config"]
