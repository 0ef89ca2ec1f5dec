"""The `reward` key. A new kind is a config with a `load` method, added to the union of a mix's parts."""

from typing import Annotated

from pydantic import Field

from .kinds.debiased import DebiasedRewardConfig
from .kinds.mix import MixRewardConfig, Part

RewardConfig = Annotated[Part | MixRewardConfig | DebiasedRewardConfig, Field(discriminator="kind")]
