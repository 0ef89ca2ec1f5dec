"""conda-forge's llama.cpp, with SmolLM2 as its model. The first use installs and converts what it needs."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import pytest
import tiny
from cluster import free_port
from transformers import AutoModelForCausalLM, AutoTokenizer

from prefloop.llm.vllm.client import VllmClient

ENVIRONMENT = Path(__file__).parents[2] / ".venv-llama"
SERVER, PACKAGES, MODEL = ENVIRONMENT / "bin/llama-server", ENVIRONMENT / "python", ENVIRONMENT / "smollm2.gguf"


def install():
    """Set up whatever is missing, or skip the test."""
    if not SERVER.exists():
        if not shutil.which("micromamba"):
            pytest.skip("llama.cpp is installed with micromamba, which is not on PATH.")
        _run("micromamba", "create", "--yes", "--prefix", ENVIRONMENT, "--channel=conda-forge", "llama.cpp=*=cpu*")
    if not MODEL.exists():
        _run(sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade", "--target", PACKAGES, "gguf")
        sys.path.append(str(PACKAGES))
        _convert(partial := MODEL.with_suffix(".partial"))
        partial.rename(MODEL)


def _run(*command):
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        pytest.skip(f"llama.cpp could not be set up: {done.stderr[-300:]}")


def _convert(path):
    """Write SmolLM2 as GGUF, in full precision. conda-forge's package has no converter."""
    gguf = import_module("gguf")
    model = AutoModelForCausalLM.from_pretrained(tiny.SMOLLM, dtype="float32")
    config, tokenizer = model.config, AutoTokenizer.from_pretrained(tiny.SMOLLM)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    ids = range(config.vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    special = tokenizer.added_tokens_decoder
    writer.add_token_types([gguf.TokenType.CONTROL if id_ in special else gguf.TokenType.NORMAL for id_ in ids])
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers a head's two halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def serving(log):
    """Yields the URL of a server that knows the model as `served`."""
    install()
    url = f"http://127.0.0.1:{(port := free_port())}/v1"
    command = [SERVER, "--model", MODEL, "--alias", "served", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--ctx-size", "4096", "--parallel", "1", "--threads", "1"]
    with Path(log).open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while VllmClient(url).status_of("/health") != 200:
                assert server.poll() is None, Path(log).read_text()[-4000:]
                time.sleep(0.2)
            yield url
        finally:
            server.kill()
