"""The `reward` key. To add a kind, write its config in a file of `kinds/` and list it in `Single`."""

from typing import Annotated

from pydantic import Discriminator

from .kinds.debiased import DebiasedRewardConfig
from .kinds.exact import ExactRewardConfig
from .kinds.format import FormatRewardConfig
from .kinds.function import FunctionRewardConfig
from .kinds.generative import GenrmRewardConfig
from .kinds.grounded import GroundedRewardConfig
from .kinds.implicit import ImplicitRewardConfig
from .kinds.math import MathRewardConfig
from .kinds.mix import MixRewardConfig
from .kinds.model import ModelRewardConfig
from .kinds.prompted import JudgeRewardConfig
from .kinds.remote import HttpRewardConfig
from .longreward.reward import LongRewardConfig

# The rewards that hold no other.
Single = (
    ModelRewardConfig
    | ImplicitRewardConfig
    | FunctionRewardConfig
    | LongRewardConfig
    | GroundedRewardConfig
    | JudgeRewardConfig
    | GenrmRewardConfig
    | HttpRewardConfig
    | ExactRewardConfig
    | MathRewardConfig
    | FormatRewardConfig
)
Mix = MixRewardConfig[Annotated[Single, Discriminator("kind")]]
Debiased = DebiasedRewardConfig[Annotated[Single | Mix, Discriminator("kind")]]

RewardConfig = Annotated[Single | Mix | Debiased, Discriminator("kind")]
