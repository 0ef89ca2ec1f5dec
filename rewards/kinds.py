"""The `reward` key. A new kind is a config with a `load` method, added to this union."""

from typing import Annotated

from pydantic import Field

from .function import FunctionRewardConfig
from .implicit import ImplicitRewardConfig
from .longreward.reward import LongRewardConfig
from .model import ModelRewardConfig

RewardConfig = Annotated[
    ModelRewardConfig | ImplicitRewardConfig | FunctionRewardConfig | LongRewardConfig, Field(discriminator="kind")
]
