"""How the trainer's weights reach vLLM: as an adapter, from a folder, or by NCCL."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path
from secrets import token_hex
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor

from ...core import ranks
from ...core.context import changed_context, current_context
from ...core.errors import RunError, first_line
from ...core.files import digest
from ...llm.background import in_background
from ...llm.vllm.client import SECONDS_FOR_A_LOOK, EngineError, VllmClient
from ...models.chat.template import ChatTemplate
from ...models.loading.weights import load_merged
from ...models.private import of_transformers
from ...models.sampling.sampler import SampleRequest
from ..engine.saving import writing
from ..engine.trainer import Engine
from .fleet import Fleet, on_all_ranks
from .nccl import NcclTransfer
from .needs import Needs

log = logging.getLogger(__name__)

UNCHANGED = 0.1  # Two log-probabilities that differ by less may do so by rounding.
SECONDS_TO_RESTORE = 600


def may_use_nccl(needs: Needs, engine: Engine) -> bool:
    """Whether whole weights go to GPUs other than the trainer's, in engines that the first rank leads."""
    is_one_node = ranks.place_on_node()[1] == ranks.count()
    is_apart = bool(needs.keys.url) or (is_one_node and not needs.sleeps)
    wanted = needs.keys.vllm.transfer == "auto" and not needs.serving.lora_rank
    return wanted and is_apart and engine.args.device.type == "cuda"


class Delivery:
    """Every rank makes one, and calls `send` at the same time. The first rank writes, and those that lead tell."""

    def __init__(self, needs: Needs, engine: Engine, fleet: Fleet) -> None:
        self._needs, self._engine, self._fleet = needs, engine, fleet
        self.model_name = fleet.model_name
        """What to ask the engines for, to get the weights that were sent last."""
        # What a killed start of this run has left, at a server or on disk, is known by this.
        self._prefix = f"prefloop-{digest(str(engine.run.path.resolve()))[:10]}-"
        self._root = Path(needs.keys.vllm.folder or current_context().engines.folder).expanduser().resolve()
        self._nccl: NcclTransfer | None = None
        self.by_nccl = may_use_nccl(needs, engine) and ranks.from_first(ranks.is_first() and self._prepare_nccl())
        self._has_replaced_weights = self._has_tried_adapter = False

    def send(self) -> None:
        # vLLM keeps a prompt's keys and values by its adapter's name, so no name comes twice.
        name = ranks.from_first(f"{self._prefix}{self._engine.state.global_step}-{token_hex(4)}")
        folder, saver = self._root / name, self._engine.saver
        is_adapted = isinstance(self._engine.model, PeftModel)
        dtype = torch.float32 if is_adapted else getattr(torch, self._needs.serving.dtype)
        self._engine.trainer.release_weights()
        weights = saver.policy_weights(self._engine.trainer.is_deepspeed_enabled, dtype)
        if self._needs.serving.lora_rank:
            if not self._has_tried_adapter:
                self._try_adapter(weights, folder.with_name(f"{name}-trial"))
            self._send_adapter(weights, folder)
        else:
            self._send_whole(weights, folder)
        if ranks.is_first():
            self._remove_files(kept=name if self._needs.serving.lora_rank else None)

    def _try_adapter(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Check with a random adapter that vLLM applies one. A new adapter changes nothing, so it cannot show that."""
        generator = torch.Generator().manual_seed(0)
        noise = {
            key: torch.randn(weight.shape, generator=generator) for key, weight in weights.items() if "lora_B" in key
        }
        self._send_adapter(weights | noise if ranks.is_first() else {}, folder)
        request = SampleRequest(self._needs.probe[0], 1, self._needs.probe[1].max_new_tokens, temperature=0)

        def compare() -> None:
            for client in self._fleet.clients if self._fleet.leads else ():
                # One after the other: vLLM on a CPU applies an adapter also to the base's requests in the same batch.
                (plain,) = in_background(client.generate(self._fleet.model_name, request, ())).result()
                (adapted,) = in_background(client.generate(folder.name, request, ())).result()
                if plain.ids.equal(adapted.ids) and (plain.log_q - adapted.log_q).abs().max() < UNCHANGED:
                    advice = f"Set {self._needs.key}.vllm.merge=true"
                    raise RunError(f"vLLM at {client.url} loads the adapter, and does not apply it. {advice}.")

        on_all_ranks(compare)
        self._has_tried_adapter = True

    def _send_adapter(self, weights: dict[str, Tensor], folder: Path) -> None:
        if ranks.is_first():
            with writing(folder):
                self._engine.saver.write_policy(weights, folder, save_embedding_layers=False)
        ranks.wait()

        def load() -> None:
            self._unload_adapters()
            adapter = {"lora_name": folder.name, "lora_path": str(folder)}
            self._fleet.tell(
                "/v1/load_lora_adapter", adapter | {"is_3d_lora_weight": self._needs.serving.adapts_experts}
            )

        on_all_ranks(load)
        self.model_name = folder.name

    def _send_whole(self, weights: dict[str, Tensor], folder: Path) -> None:
        if not self._has_replaced_weights:
            # With its weights at zero, the first check fails if any does not arrive, however little it is trained.
            self._has_replaced_weights = True
            on_all_ranks(lambda: self._fleet.tell("/collective_rpc", {"method": "reset_weights"}))
        merged = None
        if ranks.is_first() and isinstance(self._engine.model, PeftModel):
            merged = self._merged(weights, folder.with_name(f"{folder.name}-adapter"))
            weights = merged.state_dict()
        if self.by_nccl:
            on_all_ranks(lambda: self._broadcast(merged or self._engine.model, weights))
        else:
            if ranks.is_first():
                with writing(folder):
                    merged.save_pretrained(folder) if merged else self._engine.saver.write_policy(weights, folder)
            ranks.wait()
            on_all_ranks(lambda: self._fleet.tell("/collective_rpc", _reloading(str(folder))))
        on_all_ranks(self._forget_prompts)

    def _merged(self, adapter: dict[str, Tensor], folder: Path) -> Any:
        """A copy of the base in main memory, with the adapter merged in."""
        with writing(folder):
            self._engine.saver.write_policy(adapter, folder)
            self._engine.chat.save(folder, self._engine.saver.metadata)
        in_fp32 = torch.autocast(self._engine.args.device.type, enabled=False)
        with changed_context(sharded_models=None), torch.random.fork_rng(devices=[]), in_fp32:
            return load_merged(ChatTemplate(str(folder)), getattr(torch, self._needs.serving.dtype), scorer=False)

    def _forget_prompts(self) -> None:
        """Drop the keys and values that the earlier weights have computed."""
        for client, reply in zip(self._fleet.clients, self._fleet.tell("/reset_prefix_cache"), strict=False):
            if reply and not reply.get("success"):
                raise EngineError(client.url, "keeps what the earlier weights computed, as others are using it", 409)

    def _prepare_nccl(self) -> bool:
        clients = self._fleet.clients
        try:
            if self._needs.keys.url:
                settings = clients[0].get("/server_info?config_format=json")["vllm_config"]["weight_transfer_config"]
                if (settings or {}).get("backend") != "nccl":
                    raise RuntimeError("""the server lacks --weight-transfer-config '{"backend": "nccl"}'""")
            self._nccl = NcclTransfer(clients, self._engine.args.device, self._needs.keys.vllm.timeout)
        except Exception as error:
            log.warning("Weights go to vLLM through a folder, and not by NCCL: %s", first_line(error))
        return self._nccl is not None

    def _broadcast(self, hf_model: Any, weights: dict[str, Tensor]) -> None:
        if not self._nccl:  # This is not the first rank.
            return
        try:
            self._nccl.send(of_transformers.as_saved(hf_model, weights))
        except Exception as error:
            self._fleet.kill()  # Their workers may still be waiting for the rest.
            raise EngineError(self._fleet.clients[0].url, f"got no weights by NCCL: {first_line(error)}") from error

    def after_failure(self) -> None:
        """An NCCL group does not outlive one of its members."""
        if self.by_nccl:
            log.warning("Weights go to vLLM through a folder from here on.")
            self.by_nccl = False
            self._leave_nccl()

    def _leave_nccl(self) -> None:
        nccl, self._nccl = self._nccl, None
        if nccl:
            with suppress(RuntimeError):
                nccl.leave()

    def _unload_adapters(self) -> None:
        for client in self._fleet.clients if self._fleet.leads else ():
            for name in [name for name in client.models() if name.startswith(self._prefix)]:
                _post(client, "/v1/unload_lora_adapter", {"lora_name": name}, SECONDS_FOR_A_LOOK)

    def _remove_files(self, kept: str | None) -> None:
        for folder in self._root.glob(f"{self._prefix}*"):
            if folder.name != kept:
                shutil.rmtree(folder, ignore_errors=True)

    def end(self) -> None:
        """Remove what was written, and leave a server at `url` with the weights that it began with. No rank waits."""
        if not ranks.is_first():
            return
        self._leave_nccl()
        try:
            if self._needs.keys.url:
                self._restore(self._fleet.clients[0])
        except EngineError as error:
            log.warning("%s. It may still have this job's weights, so start it again before other use.", error)
        finally:
            self._remove_files(kept=None)

    def _restore(self, client: VllmClient) -> None:
        self._unload_adapters()
        if self._has_replaced_weights and (served := client.models().get(self._fleet.model_name)):
            _post(client, "/collective_rpc", _reloading(served["root"]), SECONDS_TO_RESTORE)
            self._forget_prompts()


def _reloading(model: str) -> dict[str, Any]:
    return {"method": "reload_weights", "kwargs": {"weights_path": model}}


def _post(client: VllmClient, route: str, body: Any, seconds: float) -> None:
    in_background(client.call("POST", route, body, seconds)).result()
