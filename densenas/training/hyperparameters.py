"""How weights are trained, in a search and after it."""

import math
from typing import Annotated, Literal

from pydantic import Field

from densenas.settings import Settings
from densenas.training.optimizers import OptimizerName

Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(gt=0)]


class TrainSettings(Settings):
    steps: Annotated[int, Field(ge=0, le=10**9)] = 1500
    optimizer: OptimizerName = "adam"
    lr: Rate = 1e-3
    """The weights' rate at the top of the cosine."""
    final_lr: Annotated[float, Field(ge=0)] = 0.0
    lr_ramp: Share = 0.03
    """The share of the steps over which the rate rises from zero."""
    weight_decay: Annotated[float, Field(ge=0, le=10)] = 0.0
    """Each step shrinks the hidden layers' matrices by this times the rate."""
    validations: Annotated[int, Field(ge=1, le=10_000)] = 10
    precision: Literal["auto", "full", "bfloat16"] = "auto"
    """`auto` mixes in bfloat16 on a CUDA device that has it."""
    compile: bool | Literal["auto"] = "auto"
    """`auto` compiles on a CUDA device, for trainings long enough to repay it."""
    cuda_graphs: bool | Literal["auto"] = "auto"
    """Replay each step as a CUDA graph. `auto` does so where no code of the user's is in it."""

    def rate(self, step: int) -> float:
        ramp = min(1.0, (step + 1) / max(1.0, self.lr_ramp * self.steps))
        cosine = (1 + math.cos(math.pi * step / self.steps)) / 2
        return ramp * (self.final_lr + (self.lr - self.final_lr) * cosine)

    def validates(self, step: int) -> bool:
        return step % math.ceil(self.steps / self.validations) == 0
