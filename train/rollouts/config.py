"""The keys that say who samples a policy in training."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ...core.config import OPERATIONAL
from ...core.errors import InvalidKeyError
from ...llm.server import VARIABLE_NAME, Url
from ...llm.vllm.config import EngineChoice, VllmConfig
from ...models.sampling.generation import OnPolicySampling

FOR_STARTING = {"python", "gpus", "memory", "args", "tensor_parallel"}
# TRL's names for the same, which `rloo` and `grpo` take as `trainer.` keys.
TRL_FIELDS: dict[str, Any] = {
    "use_vllm": bool,
    "vllm_mode": Literal["colocate", "server"],
    "vllm_model_impl": str,
    "vllm_enable_sleep_mode": bool,
    "vllm_gpu_memory_utilization": float,
    "vllm_max_model_length": int | None,
    "vllm_tensor_parallel_size": int,
    "vllm_server_base_url": str | None,
    "vllm_server_host": str,
    "vllm_server_port": int,
    "vllm_server_timeout": float,
    "vllm_group_port": int,
}


class RolloutVllm(VllmConfig):
    tensor_parallel: int = Field(default=1, ge=1)
    """GPUs for each engine. A node has as many engines as its `gpus` make."""
    transfer: Literal["auto", "folder"] = "auto"
    """`auto` sends whole weights by NCCL where the devices allow, and `folder` always writes them."""
    folder: str | None = None
    """Where weights are written for vLLM, which must see the same path; by default vllm/ in the run's folder."""
    merge: bool = False
    """Merge adapters and send whole weights, as is done anyway for those that vLLM cannot load."""
    max_gap: float | None = Field(default=None, gt=0)
    """Stop if its log-probabilities are further from the trainer's, in the mean; by default 0.1, or 0.01 in fp32."""
    timeout: float = Field(default=3600, gt=0)
    """Seconds for one request, after which the engine counts as dead."""
    restarts: int = Field(default=2, ge=0)
    """Further tries when the engine fails, after which the run stops and can be resumed."""


class RolloutEngine(EngineChoice):
    vllm: Annotated[RolloutVllm, OPERATIONAL] = RolloutVllm()  # pyright: ignore[reportIncompatibleVariableOverride]
    url: Annotated[Url | None, OPERATIONAL] = None
    """A running vLLM, to which the job sends its weights."""
    model: Annotated[str | None, OPERATIONAL] = None
    """The name under which it serves the starting model; by default its only one."""
    api_key_env: Annotated[str, OPERATIONAL] = Field(default="OPENAI_API_KEY", pattern=VARIABLE_NAME)
    """The environment variable that holds its key, if it needs one."""

    @property
    def uses_vllm(self) -> bool:
        return self.starts_vllm or bool(self.url)

    def check_at(self, key: str) -> None:
        """For the job's validator, where these keys are under `key`: refuse those that would have no effect."""
        given = self.vllm.model_dump(exclude_defaults=True)
        if self.url and self.starts_vllm:
            raise InvalidKeyError(
                "starts a server, and `url` names a running one. Use one or the other", f"{key}.engine"
            )
        if self.model and not self.url:
            raise InvalidKeyError("is a name at a server, and needs `url`", f"{key}.model")
        if not self.starts_vllm and (unused := [name for name in given if name in FOR_STARTING or not self.url]):
            raise InvalidKeyError("has no effect without engine=vllm", f"{key}.vllm.{unused[0]}")


class TrainingSampling(RolloutEngine, OnPolicySampling):
    overlap: bool = False
    """With vLLM: sample the next step while this one trains, so from weights that are one step old."""
    importance_cap: float = Field(default=2, ge=1)
    """With vLLM: a token's loss is weighted by the trainer's probability over vLLM's, up to this."""

    def check_at(self, key: str) -> None:
        super().check_at(key)
        for name in ("overlap", "importance_cap"):
            if not self.uses_vllm and getattr(self, name) != TrainingSampling.model_fields[name].default:
                raise InvalidKeyError("has no effect without engine=vllm or `url`", f"{key}.{name}")

    def with_trls_keys(self, trainer: dict[str, Any]) -> "TrainingSampling":
        """These keys, and what the `TRL_FIELDS` in `trainer` mean, with TRL's defaults."""
        if not trainer.get("use_vllm"):
            return self
        if self.uses_vllm:
            raise InvalidKeyError("sampling.engine or sampling.url says the same. Use one of them", "trainer.use_vllm")
        if trainer.get("vllm_mode") == "server":
            host = trainer.get("vllm_server_host", "0.0.0.0").replace("0.0.0.0", "127.0.0.1")
            keys = {
                "url": trainer.get("vllm_server_base_url") or f"http://{host}:{trainer.get('vllm_server_port', 8000)}"
            }
            # A server that was started for TRL takes no adapters.
            vllm = {"wait": trainer.get("vllm_server_timeout", 240), "merge": True}
        else:
            keys = {"engine": "vllm"}
            flags = {
                "model-impl": trainer.get("vllm_model_impl"),
                "max-model-len": trainer.get("vllm_max_model_length"),
            }
            vllm = {
                "memory": trainer.get("vllm_gpu_memory_utilization", 0.3),
                "tensor_parallel": trainer.get("vllm_tensor_parallel_size", 1),
                "args": {name: value for name, value in flags.items() if value} | self.vllm.args,
            }
        vllm |= self.vllm.model_dump(exclude_defaults=True, exclude={"args"} if "args" in vllm else None)
        return self.model_copy(update=keys | {"vllm": RolloutVllm.model_validate(vllm)})
