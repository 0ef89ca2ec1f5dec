"""Where a model is, what it consists of, and what prefloop saved beside it."""

from glob import escape
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel

from ...core import ranks
from ...core.config import STAGE_REFERENCE, Fingerprint
from ...core.context import current_context
from ...core.errors import UserError, under_key
from ...core.files import digest, file_fingerprint, read_json
from ...core.run_folder import RunFolder
from ..private import of_transformers
from .hub import not_loaded

METADATA_FILE = "prefloop.json"
METADATA_VERSION = 2
MODEL_SUFFIXES = {".safetensors", ".bin", ".json", ".jinja", ".model", ".txt"}


class ModelMetadata(BaseModel):
    """What later stages need to know of a trained model, and a Hugging Face folder has no place for."""

    format_version: int = METADATA_VERSION
    chat_template_kwargs: dict[str, Any] = {}
    stop_tokens: list[str] = []
    keep_tokens: list[str] = []
    reasoning: bool = False
    """Whether a reward model was trained to read a response's reasoning."""
    max_length: int | None = None
    """The limit that a reward model was trained with."""
    max_new_tokens: int | None = None
    """The limit on a generative reward model's replies in training."""
    helpfulness: bool = False
    """Whether those replies rated each response's helpfulness."""
    reference: str | None = None
    """The model that a policy was kept close to, and its fingerprint."""
    reference_fingerprint: str | None = None
    base_fingerprint: str | None = None
    """The fingerprint of an adapter's base, if that is in a run folder."""
    quantization: str | None = None
    """The starting model's in training, as are the next two. An adapter's base loads that way again."""
    rope_scaling: dict[str, Any] = {}
    quantised_from_bf16: bool = False


def goes_on_in_first_format() -> bool:
    """Whether this job resumes from a checkpoint of format 1, and so must train the tensors that such a run did.

    That is an image-and-text model in the class for text where it has one, with nothing frozen or left without an
    adapter for being unreachable, and with no adapters on token rows or on experts that peft does not find itself.
    """
    return current_context().model_format == 1


def locate(name: str) -> str:
    """Resolve a model's name to a hub id, or to the absolute path of a model's folder.

    A run's folder stands for the model that it wrote, and a loop's for the policy that it promoted.
    """
    folder = Path(name).expanduser()
    if not folder.exists():
        return name
    if not folder.is_dir():
        raise UserError(f"{name} is a file. Give a model's folder or a hub id")
    if record := RunFolder(folder).record():
        if record["status"] == "finished" and not (folder / "model").is_dir():
            summary = RunFolder(folder).summary()
            policy = summary.get("policy", "") if "rounds" in summary else ""
            if policy is None:
                raise UserError(f"{name} promoted no policy. Its report says why")
            folder /= policy
        if record["status"] != "finished" or not (folder / "model").is_dir():
            raise UserError(f"{name} is a {record['status']} `{record['job']}` run, with no final model")
        folder /= "model"
    return str(folder.resolve())


def model_file(name: str, file: str, required: bool = False) -> Path | None:
    try:
        found = of_transformers.model_file(locate(name), file, required)
    except (OSError, ValueError) as error:
        raise not_loaded(name, error) from error
    return Path(found) if found else None


def adapter_settings(name: str) -> dict[str, Any]:
    """The content of an adapter's adapter_config.json. It is empty for a whole model."""
    if not Path(locate(name)).is_dir() and model_file(name, "config.json"):
        return {}
    return read_json(file) if (file := model_file(name, "adapter_config.json")) else {}


def adapter_base(name: str) -> str | None:
    """The model that an adapter was trained on, or None if `name` is a whole model."""
    if not (settings := adapter_settings(name)):
        return None
    base, metadata = settings["base_model_name_or_path"], read_metadata(name)
    fingerprint = metadata.base_fingerprint
    if not fingerprint and metadata.reference == base:
        fingerprint = metadata.reference_fingerprint
    found = fingerprint and found_again(base, fingerprint, name)
    if metadata.base_fingerprint and not found:
        raise UserError(f"{name} is an adapter for weights that are no longer in {base}")
    return found or base


def base_fingerprint(name: str) -> str | None:
    """The fingerprint to record for the base of an adapter that is trained from `name`.

    It is None unless the base is in a run's folder, the only place where prefloop itself may replace weights.
    """
    base = Path(locate(adapter_base(name) or name))
    is_in_a_run = any((folder / "run.json").is_file() for folder in base.parents[:3])
    return model_fingerprint(str(base)) if is_in_a_run else None


def found_again(recorded: str, fingerprint: str, by: str) -> str | None:
    """The folder with the weights that the model `by` saw at `recorded`.

    A loop sets a stage aside when its settings change, and may have taken its stages from another loop or been moved.
    """
    folder, places = Path(recorded), [Path(recorded)]
    stage = escape(folder.parent.name.partition(".superseded")[0])
    for loop in (*folder.parents[1:2], *Path(locate(by)).parents[1:3]) if folder.name == "model" else ():
        places += [*loop.glob(f"{stage}/model"), *sorted(loop.glob(f"{stage}.superseded*/model"))]
    for place in places:
        if place.is_dir() and model_fingerprint(str(place)) == fingerprint:
            return str(place)
    return None


def read_metadata(name: str) -> ModelMetadata:
    file = model_file(name, METADATA_FILE)
    metadata = ModelMetadata.model_validate(read_json(file)) if file else ModelMetadata()
    if metadata.format_version > METADATA_VERSION:
        raise UserError(f"{name} was saved by a newer prefloop. Upgrade to load it")
    return metadata


def model_fingerprint(name: str) -> str:
    """A hash of a folder's weights, tokenizer and settings, or a hub model's commit. An adapter's covers its base."""
    folder, base = Path(locate(name)), adapter_base(name)
    # Of a file that is not required, transformers does not say that the hub could not be reached.
    config = model_file(name, "adapter_config.json" if base else "config.json", required=not folder.is_dir())
    if config is None:
        in_sweep = f". Name one run of this sweep, such as {folder / '0'}" if (folder / "0/run.json").is_file() else ""
        raise UserError(f"{name} is not a model: its folder has no config.json{in_sweep}")
    if not folder.is_dir():
        fingerprint = f"{name}@{config.parent.name}"
    else:
        files = sorted(file for file in folder.iterdir() if file.suffix in MODEL_SUFFIXES)
        # Ranks begin at different files, and then find the others' hashes in the cache.
        first = len(files) * ranks.index() // ranks.count()
        hashes = {file.name: file_fingerprint(file) for file in files[first:] + files[:first]}
        fingerprint = f"xxh3:{digest(hashes)}"
    return f"{fingerprint} on {model_fingerprint(base)}" if base else fingerprint


WEIGHTS = Fingerprint(model_fingerprint)
ModelName = Annotated[str, WEIGHTS]
OptionalModelName = Annotated[str | None, WEIGHTS]


def local_or_served(model: str | None, url: str | None) -> dict[str, str]:
    """A config's identity for its `model`: the weights where they load here, and the name where a server has them."""
    if model is None:
        return {}
    with under_key("model"):
        return {"model": model if url or STAGE_REFERENCE.fullmatch(model) else model_fingerprint(model)}
