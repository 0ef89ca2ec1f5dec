"""The `serve` job: score requests until interrupted. It writes no run folder."""

import logging
import os
import resource
import socket
from contextlib import suppress
from ipaddress import ip_address
from typing import Any, Self

import uvicorn
from pydantic import Field, model_validator

from ...core.config import JobConfig, QuantizationConfig
from ...core.errors import InvalidKeyError, UserError, under_key
from ...core.files import digest
from ...core.job import Job
from ...llm.server import VARIABLE_NAME
from ...models.chat.template import ChatTemplate
from ...models.loading.locations import OptionalModelName
from ..kinds.implicit import ImplicitRewardConfig
from ..kinds.model import ModelRewardConfig
from ..kinds.remote import KEY_VARIABLE
from ..registry import RewardConfig
from .admission import Admission
from .app import Service
from .metrics import Metrics
from .openrlhf import Template
from .scheduler import Scheduler

log = logging.getLogger(__name__)

SECONDS_TO_FINISH = 30
CONNECTIONS = 65535  # What the listen backlog and the limit on open files are raised to, where the system allows.
FEW_OPEN_FILES = 2048


class ServeConfig(QuantizationConfig, JobConfig):
    reward: RewardConfig
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on. The default is reached from this machine alone."""
    port: int = Field(default=8000, ge=0, le=65535)
    """0 takes any free one."""
    api_key_env: str = Field(default=KEY_VARIABLE, pattern=VARIABLE_NAME)
    """The environment variable with the bearer token that requests must have. The default may be unset."""
    max_request_bytes: int = Field(default=16 * 2**20, ge=1)
    """A larger request is refused."""
    max_responses: int = Field(default=1024, ge=1)
    """A request with more responses is refused."""
    max_requests: int = Field(default=256, ge=1)
    """While this many are at work, others wait their turn. Requests over 1 MiB are counted apart."""
    max_held_bytes: int = Field(default=4 * 2**30, ge=2**20)
    """For the bodies of all requests together. Large uploads are paused to stay within it."""
    body_timeout: float = Field(default=30, gt=0)
    """Seconds for a body's first 64 KiB to arrive, and again for the rest."""
    long_row_characters: int | None = Field(default=2**20, ge=1)
    """A longer row is scored in a second thread, so that others need not wait. null keeps the reward to one thread."""
    policy: OptionalModelName = None
    """For /get_reward: the model whose chat template wrote the requests; by default the reward's own."""

    @model_validator(mode="after")
    def _keeps_nothing(self) -> Self:
        if self.out or self.wandb.mode != "disabled":
            raise ValueError("`serve` writes no run, so `out` and `wandb` have no effect")
        if self.launch.kind == "slurm":
            raise InvalidKeyError("`serve` runs where it is started", key="launch")
        return self


def serve(config: ServeConfig) -> dict[str, Any]:
    token = os.environ.get(config.api_key_env, "").strip()
    if not token and config.api_key_env != KEY_VARIABLE:
        raise UserError(f"{config.api_key_env} is not set", key="api_key_env")
    with under_key("reward"):
        fingerprint = digest(config.reward.identity())
    template = _template(config)
    config.reward.check([])
    with _bound(config.host, config.port) as listener:  # Before the weights load, since the port may be taken.
        scheduler = Scheduler(config.reward.load(), config.max_requests, config.long_row_characters)
        service = Service(
            admission=Admission(config.max_request_bytes, config.max_held_bytes, config.body_timeout),
            scheduler=scheduler,
            metrics=Metrics(lambda: scheduler.batches),
            fingerprint=fingerprint,
            token=token,
            max_responses=config.max_responses,
            template=template,
            strict_template=bool(config.policy),
        )
        _allow_open_files()
        host, port = listener.getsockname()[:2]
        if not token and not ip_address(host).is_loopback:
            log.warning("Anyone who can reach this machine can use the reward. Set %s.", config.api_key_env)
        settings = uvicorn.Config(
            service.app(), log_level="warning", backlog=CONNECTIONS, timeout_graceful_shutdown=SECONDS_TO_FINISH
        )
        listener.listen(settings.backlog)
        with suppress(KeyboardInterrupt):
            log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
            uvicorn.Server(settings).run([listener])
    return {"requests": service.answered, "batches": scheduler.batches}


def _template(config: ServeConfig) -> Template | None:
    if config.policy:
        return Template(ChatTemplate(config.policy))
    with suppress(UserError):  # The reward may have none, or one that cannot be read back.
        if isinstance(config.reward, ModelRewardConfig | ImplicitRewardConfig):
            return Template(ChatTemplate(config.reward.path))
    return None


def _allow_open_files() -> None:
    """Raise the soft limit on open files. It is often 1,024, and each waiting request takes one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = CONNECTIONS if hard == resource.RLIM_INFINITY else min(CONNECTIONS, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower ceiling than it reports.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    if 0 <= (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < FEW_OPEN_FILES:
        log.warning("Only %d files may be open, so fewer requests than that can wait. Raise `ulimit -n`.", limit)


def _bound(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise UserError(f"cannot listen on {host}, port {port}: {error.strerror}", key="port") from error
    return listener


JOB = Job("serve", ServeConfig, serve, has_folder=False, ends=False)
