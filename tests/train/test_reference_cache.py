import gc
import weakref
from math import log
from pathlib import Path

import pytest
import tiny
import weights

from prefloop.train.dpo import Dpo
from prefloop.train.engine import inference
from prefloop.train.preference import reference_pass


@pytest.fixture
def dpo(run, policy, preferences, monkeypatch):
    """Runs `dpo`, and gives its result and the number of pairs that its reference pass computed."""
    stock, computed = inference.infer, []
    monkeypatch.setattr(inference, "infer", lambda *args: computed.append(len(args[1])) or stock(*args))

    def dpo(*arguments, **keys):
        computed.clear()
        result = run("dpo", *arguments, **{"model": policy, "data": preferences, "ce_weight": 0} | keys)
        return result, sum(computed)

    return dpo


def first_loss(result):
    return tiny.read_rows(result.folder / "metrics.jsonl")[0]["loss"]


def test_a_sweep_computes_each_pair_once(dpo, tmp_path):
    assert dpo("data.limit=5")[1] == 5
    assert dpo(beta=0.3)[1] == 3
    result, computed = dpo("trainer.learning_rate=1e-3", seed=4, batch_size=3)
    assert (computed, first_loss(result)) == (0, pytest.approx(log(2), abs=1e-5))


def test_other_weights_template_tokens_or_precision_are_computed_anew(dpo, tmp_path):
    model = tiny.save(tmp_path / "model")
    assert dpo(model=model)[1] == 8
    tiny.save(tmp_path / "model", seed=1)
    rows = tiny.preference_rows()
    rows[0]["chosen"], rows[0]["rejected"] = rows[0]["rejected"], rows[0]["chosen"]
    rows[1]["prompt"][0]["content"] += "?"
    changes = [
        ([], 8),
        (["chat_template=" + tiny.CHATML.replace("\n", ": ")], 8),
        (["trainer.bf16=true"], 8),
        ([f"data={tiny.write_rows(tmp_path / 'edited.jsonl', rows)}"], 2),
    ]
    for change, pairs in changes:
        keys = dict(argument.split("=", 1) for argument in change)
        result, computed = dpo(model=model, **keys)
        assert (computed, first_loss(result)) == (pairs, pytest.approx(log(2), abs=1e-4))


def test_a_second_model_is_gone_before_the_first_step_and_is_not_loaded_again(dpo, tmp_path, monkeypatch):
    reference = dpo("trainer.learning_rate=1e-2", lora="default")[0].folder
    load, step, loaded = reference_pass.load_like, Dpo.step, []

    def noted(*args):
        model = load(*args)
        loaded.append(weakref.ref(next(model.parameters())))
        return model

    def alone(*args):
        assert [weight() for weight in loaded] == [None]
        return step(*args)

    monkeypatch.setattr(reference_pass, "load_like", noted)
    monkeypatch.setattr(Dpo, "step", alone)
    gc.disable()
    try:
        first, second = (dpo(reference=reference, out=out)[0] for out in ("first", "second"))
    finally:
        gc.enable()
    assert abs(first_loss(first) - log(2)) > 1e-3
    weights.assert_same(first.folder, second.folder, atol=0)


def test_an_interrupted_reference_pass_goes_on_where_it_stopped(dpo, tmp_path, monkeypatch):
    data = tiny.write_rows(tmp_path / "many.jsonl", tiny.preference_rows(70))
    stock = inference.infer

    def stop_at_the_short_chunk(*args):
        if len(args[1]) < 64:
            raise KeyboardInterrupt
        return stock(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(inference, "infer", stop_at_the_short_chunk)
        dpo(data=data, batch_size=70)
    assert dpo(data=data, batch_size=70)[1] == 6


def test_a_damaged_or_unwritable_cache_costs_only_time(dpo, monkeypatch, caplog):
    dpo()
    (file,) = Path(".cache").glob("reference-v1/*/*.json")
    file.write_bytes(file.read_bytes()[:40])
    assert dpo(seed=1)[1] == 8
    assert f"{file.name} could not be read" in caplog.text
    monkeypatch.setenv("PREFLOOP_CACHE", str(file))
    assert first_loss(dpo(seed=2)[0]) == pytest.approx(log(2), abs=1e-5)
    assert "The reference pass is not cached" in caplog.text
