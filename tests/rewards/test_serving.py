import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import served
import tiny
from served import call
from server import chat_server
from transformers import AutoTokenizer

from prefloop.core.errors import UserError

KEY = {"Authorization": "Bearer sesame-4711"}
ROW = {"prompt": "Hi", "response": "Hello"}


@pytest.fixture(scope="module")
def url(scorer):
    keys = ["reward=model", f"reward.path={scorer}", "max_request_bytes=50000", "max_responses=40"]
    with served.command(*keys, PREFLOOP_API_KEY="sesame-4711") as url:
        yield url


def turns(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def test_32_concurrent_clients_each_get_their_own_scores_from_shared_batches(url, scorer):
    plain, barrier, before = served.plain_score(scorer), threading.Barrier(32), call(f"{url}/health")[1]

    def client(number):
        rows = [
            {"id": f"{number}-{turn}", "prompt": f"Is {number % 5} " + "so " * turn + "good?"}
            | {"responses": [f"yes {number} " * (1 + n * turn) for n in range(1 + number % 3)]}
            for turn in range(4)
        ]
        barrier.wait()
        return [(row, *call(f"{url}/score", row, **KEY)) for row in rows]

    with ThreadPoolExecutor(32) as pool:
        exchanges = [exchange for of_client in pool.map(client, range(32)) for exchange in of_client]
    for row, status, reply in exchanges:
        assert (status, reply["id"]) == (200, row["id"])
        assert reply["scores"] == pytest.approx([plain(turns(row["prompt"], r)) for r in row["responses"]], abs=1e-4)
    after = call(f"{url}/health")[1]
    assert after["requests"] - before["requests"] == 128 > 2 * (after["batches"] - before["batches"])
    assert url.startswith("http://127.0.0.1:")


@pytest.mark.parametrize(
    ("route", "body", "headers", "status", "message"),
    [
        ("score", b"{", KEY, 400, "not JSON"),
        ("score", b'{"prompt": "\xff"}', KEY, 400, "not JSON"),
        ("score", b'{"prompt": "\\ud800", "response": "a"}', KEY, 400, "not JSON"),
        ("score", b"[" * 5000, KEY, 400, "not JSON"),
        ("score", b"7", KEY, 422, "must be an object"),
        ("score", [], KEY, 422, "nothing to score"),
        ("score", {"text": "Hi"}, KEY, 422, "match no known format"),
        ("score", [ROW, {"prompt": "Hi"}], KEY, 422, "row 1: has no response"),
        ("score", {"prompt": [{"role": "king", "content": "Hi"}], "response": "a"}, KEY, 422, "`role`"),
        ("score", ROW | {"tools": [{"name": "f"}]}, KEY, 422, "leaves out tool 1"),
        ("score", ROW | {"response": "a" * 50_000}, KEY, 413, "over 50,000 bytes"),
        ("score", ROW | {"response": "a" * 20_000_000}, KEY, 413, "over 50,000 bytes"),
        ("score", iter([b" " * 30_000] * 2), KEY, 413, "over 50,000 bytes"),  # Chunked, with no length.
        ("score", {"prompt": "Hi", "responses": ["a"] * 41}, KEY, 413, "over 40 responses"),
        ("score", ROW, {}, 401, "Bearer"),
        ("score", ROW, {"Authorization": "Bearer sésame"}, 401, "Bearer"),
        ("score", ROW, KEY | {"Origin": "null"}, 403, "web pages"),
        ("score", None, KEY, 405, "POST /score"),
        ("scores", ROW, KEY, 404, "POST /score"),
        ("get_reward", {"query": ["ab"]}, KEY, 422, "prompts: is required"),
        ("get_reward", {"query": ["ab"], "prompts": []}, KEY, 422, "equally long"),
        ("get_reward", {"query": ["ab"], "prompts": ["c"]}, KEY, 422, "does not hold prompts.0"),
        ("get_reward", {"query": ["ab"], "prompts": ["a"]}, {}, 401, "Bearer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_clear_4xx_and_the_server_goes_on(url, route, body, headers, status, message):
    code, reply = call(f"{url}/{route}", body, **headers)
    assert code == status and message in reply["error"]
    assert call(f"{url}/score", [ROW], **KEY)[0] == 200


def test_one_clients_bad_row_does_not_fail_its_batch(url):
    rows = [ROW | ({"tools": [{"name": "f"}]} if index % 4 == 0 else {}) for index in range(32)]
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(lambda row: call(f"{url}/score", row, **KEY)[0], rows)) == [422, 200, 200, 200] * 8


def test_openrlhf_text_is_read_back_through_the_policys_template(scorer):
    tokenizer, plain = AutoTokenizer.from_pretrained(tiny.SMOLLM), served.plain_score(scorer)
    prompts = [turns("Hi"), [{"role": "system", "content": "Be brief."}, *turns("One?", "1", "Two?")], turns("Hi")]
    texts = [tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True) for prompt in prompts]
    responses, endings = ["Hello.", "2", "Cut o"], ["<|im_end|>", "<|im_end|><|im_end|>\n", ""]
    body = {"query": list(map("".join, zip(texts, responses, endings, strict=True))), "prompts": texts, "labels": None}
    with served.in_thread("reward=model", f"reward.path={scorer}", f"policy={tiny.SMOLLM}") as url:
        status, reply = call(f"{url}/get_reward", body)
        refusal = call(f"{url}/get_reward", {"query": ["[INST] Hi [/INST] a"], "prompts": ["[INST] Hi [/INST]"]})
    expected = [
        plain([*prompt, {"role": "assistant", "content": r}]) for prompt, r in zip(prompts, responses, strict=True)
    ]
    assert status == 200 and reply["rewards"] == pytest.approx(expected, abs=1e-4)
    assert refusal[0] == 422 and "chat template" in refusal[1]["error"]


def test_a_failure_is_null_in_score_and_an_error_in_get_reward(function_reward):
    with served.in_thread(*function_reward("meta.get('label') if r else None")) as url:
        assert call(f"{url}/score", {"prompt": "Q", "responses": ["a", ""], "label": 3})[1]["scores"] == [3, None]
        sides = {"prompt": "Q", "response_a": "", "response_b": "b", "label": 3}
        assert call(f"{url}/score", sides)[1]["scores"] == [None, 3]
        body = {"query": ["Qa", "Qb"], "prompts": ["Q", "Q"], "labels": [1, 2]}
        assert call(f"{url}/get_reward", body)[1]["rewards"] == [1, 2]
        status, reply = call(f"{url}/get_reward", body | {"query": ["Qa", "Q"]})
    assert (status, reply["error"]) == (502, "query.1: the function returned None")


def test_reward_http_gives_the_servers_scores_and_needs_its_key(run, url, scorer, preferences, monkeypatch):
    with pytest.raises(UserError, match="wants its key in PREFLOOP_API_KEY"):
        run("score", "reward=http", f"reward.url={url}", data=preferences)
    monkeypatch.setenv("PREFLOOP_API_KEY", "sesame-4711")
    remote = run("score", "reward=http", f"reward.url={url}/", data=preferences)
    local = run("score", "reward=model", f"reward.path={scorer}", data=preferences)
    for ours, expected in zip(*(tiny.read_rows(r.folder / "scores.jsonl") for r in (remote, local)), strict=True):
        assert ours == expected | {"scores": pytest.approx(expected["scores"], abs=1e-4)}
    assert not any(b"sesame" in file.read_bytes() for file in Path().rglob("*") if file.is_file())


def test_another_reward_behind_the_url_is_another_run(run, preferences, function_reward):
    with served.in_thread(*function_reward("1")) as url:
        run("score", "reward=http", f"reward.url={url}", data=preferences, out="run")
    with served.in_thread(*function_reward("2")) as url, pytest.raises(UserError, match=r"reward\.served"):
        run("score", "reward=http", f"reward.url={url}", data=preferences, out="run")


def test_reward_http_asks_vllm_for_logits(run, tmp_path):
    def classify(request):
        text = request["messages"][-1]["content"]
        return 400 if text == "too long" else {"data": [{"index": 0, "probs": [len(text) - 5.0], "num_classes": 1}]}

    rows = [{"prompt": "Q", "responses": ["a", "abcdefg"]}, {"prompt": "R", "response": "too long"}]
    with chat_server(classify) as (url, asked):
        keys = ["reward=http", f"reward.url={url}", "reward.api=vllm", "reward.model=rm"]
        result = run("score", *keys, data=tiny.write_rows(tmp_path / "rows.jsonl", rows))
        with pytest.raises(UserError, match=r"set reward\.api=vllm"):
            run("score", *keys[:2], data=tmp_path / "rows.jsonl")
    assert [row["scores"] for row in tiny.read_rows(result.folder / "scores.jsonl")] == [[-4, 2], [None]]
    assert {(request["model"], request["use_activation"]) for request in asked} == {("rm", False)}


def test_mistakes_stop_the_server_before_it_starts(run, function_reward):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="cannot listen"):
        run("serve", *function_reward("1"), port=taken.getsockname()[1])
    with pytest.raises(UserError, match="MY_UNSET_KEY is not set"):
        run("serve", *function_reward("1"), api_key_env="MY_UNSET_KEY")
