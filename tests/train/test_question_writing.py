"""`questions`: parts that fit the writer's window, replies that are set aside, and runs without Word and HTML."""

import json
import re
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tiny
import word
from server import chat_server, completion

from prefloop.core.errors import RunError, UserError
from prefloop.llm.judges import JudgeConfig
from prefloop.train.questioning.screening import not_a_question, not_an_answer
from prefloop.train.questioning.window import writers_window
from prefloop.train.questioning.writing import ASK, TASKS

WINDOW = 1500
LONG = " ".join(f"Sentence number {n} is here." for n in range(120))
DOCUMENT = "The lighthouse was built of granite in 1903. 灯塔建于1903年，用的是花岗岩。"
RELEASED = Path(__file__).parents[1] / "fixtures" / "v1" / "questions"


def plain_writer(request):
    return "In 1903." if "Answer this question" in request["messages"][0]["content"] else "When?"


@contextmanager
def windowed_server(pages, text_field):
    """A writer for which each character is a token, and which refuses what does not fit in WINDOW.

    `pages` is what it answers to GET. Its /tokenize reads `text_field`, and is missing without one.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(*(200, pages[self.path]) if self.path in pages else (404, {}))

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == "/tokenize" and text_field:
                self.send(200, {"tokens": list(map(ord, request[text_field]))})
            elif self.path != "/v1/chat/completions":
                self.send(404, {})
            elif len(request["messages"][0]["content"]) + request["max_tokens"] > WINDOW:
                self.send(400, {"error": {"message": "too long"}})
            else:
                self.send(200, completion(plain_writer(request)))

        def send(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def listing(*models):
    return {"/v1/models": {"data": list(models)}}


VLLM = listing({"id": "w", "owned_by": "vllm", "max_model_len": WINDOW})
LLAMA_CPP = {"id": "w", "owned_by": "llamacpp", "meta": {"n_ctx_train": 8192}}


@pytest.fixture
def questions(run, policy):
    """The tiny model's tokenizer loads much faster than the default one."""
    return lambda url, *keys, **more: run(
        "questions", f"writer.url={url}", "writer.model=w", f"tokenizer={policy}", *keys, **more
    )


def texts(*documents):
    return tiny.write_rows(Path("texts.jsonl"), [{"text": text} for text in documents])


def test_parts_are_cut_to_the_servers_window_in_its_own_tokens(questions):
    with windowed_server(VLLM, "prompt") as url:
        result = questions(url, "writer.max_new_tokens=200", data=texts(LONG, DOCUMENT))
        with pytest.raises(UserError, match=r"writer\.max_new_tokens: the writer reads 1,500 tokens"):
            questions(url, data=texts(LONG))
    *parts, short = (row["context"] for row in tiny.read_rows(result.folder / "prompts.jsonl"))
    assert ("".join(parts), short) == (LONG, DOCUMENT) and all(WINDOW / 3 < len(part) < WINDOW for part in parts)
    assert [result.summary[key] for key in ("writer_window", "split_for_window", "skipped")] == [WINDOW, 1, {}]


@pytest.mark.parametrize(
    ("pages", "text_field", "expected"),
    [
        (VLLM, "prompt", (WINDOW, 400)),
        (VLLM, None, (WINDOW, 125)),  # 400 bytes are taken for 100 tokens, and a quarter is added.
        (
            listing({"id": "b", "max_model_len": 9}, {"id": "w", "parent": "b", "max_model_len": None}),
            "prompt",
            (9, 400),
        ),
        (listing(LLAMA_CPP | {"id": "w.gguf", "meta": {"n_ctx": 512, "n_ctx_train": 8192}}), "content", (512, 400)),
        (
            listing(LLAMA_CPP) | {"/props?model=w": {"default_generation_settings": {"n_ctx": 256}}},
            "content",
            (256, 400),
        ),
        (listing({"id": "other", "context_length": 9}, {"id": "w", "context_length": 4096}), None, (4096, 125)),
        (listing(LLAMA_CPP), "content", None),
        (listing({"id": "w", "owned_by": "openai"}), None, None),
        ({}, None, None),
    ],
)
def test_each_server_tells_its_window_in_its_own_way(pages, text_field, expected):
    with windowed_server(pages, text_field) as url:
        window = writers_window(JudgeConfig(url=url, model="w"), None)
        assert (window and (window.tokens, window.tokens_in("a" * 400))) == expected


def test_a_writer_in_this_process_has_its_models_window(policy):
    window = writers_window(JudgeConfig(model=str(policy)), None)
    assert window.tokens == json.loads(Path(policy, "config.json").read_text())["max_position_embeddings"]
    assert window.tokens_in(LONG) == len(tiny.tokenizer().encode(LONG, add_special_tokens=False))


def test_a_given_window_holds_for_a_silent_server_and_for_a_dry_run(questions):
    keys = ("writer_window=800", "writer.max_new_tokens=100", f"data={texts(LONG)}")
    with chat_server(plain_writer) as (url, requests):
        calls = questions(url, *keys, dry_run=True).summary["forecast"]["writer"]["calls"]["value"]
        assert not requests
        assert questions(url, *keys).summary["parts"] * 2 == calls == len(requests) > 2


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ("When was the lighthouse built?", None),
        ("Summarise the history of the lighthouse.", None),
        ("Based on the document, briefly explain the choice of stone.", None),
        ("The keeper left early in the winter. Give two reasons for it.", None),
        ("what was the lighthouse made of", None),
        ("Nennen Sie alle Baustoffe des Leuchtturms.", None),
        ("请总结这篇文章的主要内容。", None),
        ("متى بنيت المنارة؟", None),
        ("ประภาคารสร้างขึ้นเมื่อใด", None),
        ("The lighthouse was built of granite in 1903?", None),
        ("...", "no words"),
        ("the lighthouse was built of granite", "copied"),
        ("灯塔建于1903年，用的是花岗岩。", "copied"),
        ("The document describes a lighthouse that stands near the harbour.", "neither asks"),
        ("I'm sorry, but I cannot help with that request.", "neither asks"),
        ("A reader must be able to answer it from the document, and not without it. Why?", "repeats the request"),
        ("And why? " * 80, "over 150 words"),
    ],
)
def test_what_is_a_question(reply, cause):
    found = not_a_question(reply, DOCUMENT, ASK.format(task=TASKS["detail"]))
    assert found is None if cause is None else cause in found


@pytest.mark.parametrize(
    ("reply", "is_answer"),
    [
        ("1903", True),
        ("No.", True),
        ("The document does not give the day, but it was in 1903.", True),
        ("In 1903. The document does not mention the month.", True),
        ("The keeper did not mention the storm.", True),
        ("when was it built", False),
        ("The document does not explicitly state when it was built.", False),
        ("I'm sorry, but I can't answer that.", False),
        ("This is not mentioned in the provided text.", False),
        ("Das Dokument enthält keine Angaben dazu.", False),
        ("文档中没有提到建造时间。", False),
        ("لا تذكر الوثيقة ذلك.", False),
    ],
)
def test_what_is_an_answer(reply, is_answer):
    assert (not_an_answer(reply, "When was it built?") is None) == is_answer


STATEMENT = "This is a document about a lighthouse near the harbour."


def uneven_writer(request):
    """What it writes depends on the document's one word."""
    name, asked = re.fullmatch(r"<document>(\w+)</document>\s+(.*)", request["messages"][0]["content"], re.S).groups()
    if asked.startswith("Check"):
        return "It is made up. [[no answer]]" if name == "invented" else "[[good]]"
    if asked.startswith("Answer"):
        return "The document does not say." if name == "silent" else "In 1903."
    return STATEMENT if name == "stating" else "When?"


def test_what_is_no_question_or_has_no_answer_is_set_aside_with_its_text(questions):
    data = texts("stating", "silent", "fine", "invented")
    with chat_server(uneven_writer) as (url, requests):
        result = questions(url, "writer.patience=1", data=data)
        assert len(requests) == 3 + 3 * 2  # Three tries at the first question, and no answer to it.
        checked, unscreened = (questions(url, data=data, screen=screen).summary for screen in ("writer", "none"))
        with pytest.raises(RunError, match=r"no question is left: \{'no_question': 1\}. Of 'This is"):
            questions(url, data=texts("stating"))
    assert [row["context"] for row in tiny.read_rows(result.folder / "prompts.jsonl")] == ["fine", "invented"]
    skipped = tiny.read_rows(result.folder / "skipped.jsonl")
    assert [(row["reason"], row["query"], row.get("answer")) for row in skipped] == [
        ("no_question", STATEMENT, None),
        ("no_answer", "When?", "The document does not say."),
    ]
    assert result.summary["skipped"] == {"no_question": 1, "no_answer": 1}
    assert (checked["skipped"], unscreened["prompts"]) == ({"no_question": 1, "no_answer": 2}, 4)


def test_a_reply_that_is_no_question_is_asked_for_again(questions):
    replies = iter([STATEMENT, "When?", "In 1903."])
    with chat_server(lambda _: next(replies)) as (url, _):
        (row,) = tiny.read_rows(questions(url, data=texts(DOCUMENT)).folder / "prompts.jsonl")
    assert (row["query"], row["answer"]) == ("When?", "In 1903.")


def test_a_released_run_on_a_folder_with_a_page_is_recognised_and_a_new_run_reads_the_page(run):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    stored = shutil.copytree("finished", Path("runs/questions-479429948e"))  # Where that release put it.
    with chat_server(plain_writer) as (url, requests):
        keys = (f"writer.url={url}", "writer.model=w", "data=docs")
        assert run("questions", *keys).folder == run("questions", *keys, out=stored).folder == stored and not requests
        assert run("questions", *keys, out="new").summary["documents"] == 2


def test_a_word_file_that_is_added_later_makes_a_new_run(questions):
    Path("docs").mkdir()
    Path("docs/a.txt").write_text("Some text.")
    with chat_server(plain_writer) as (url, _):
        assert questions(url, data="docs").summary["documents"] == 1
        word.save("docs/b.docx", word.paragraph("More text."))
        rows = tiny.read_rows(questions(url, data="docs").folder / "prompts.jsonl")
    assert [row["context"] for row in rows] == ["Some text.", "More text."]


def test_an_answer_that_repeats_the_question_in_its_tags_is_none():
    assert not_an_answer("<query>When was it built?", "When was it built?") == "it repeats the question"
