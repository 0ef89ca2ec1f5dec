"""`translate` at a real HTTP server, whose scripted translator makes planted mistakes."""

import re
from pathlib import Path

import pytest
import tiny
from server import chat_server

from prefloop.core.errors import RunError, UserError
from prefloop.data.sources import DataConfig
from prefloop.train.translating.checks import first_loss

CODE = "```python\n# Add them up\nprint(1 + 2)\n```"
GERMAN = {
    "What does the little program print?": "Was gibt das kleine Programm aus?",
    "It prints **3**, as `print` writes the sum:\n\n⟦1⟧": "Es gibt **3** aus, da `print` die Summe schreibt:\n\n⟦1⟧",
    "It prints nothing at all on the screen.": "Es gibt auf dem Bildschirm überhaupt nichts aus.",
}
PROMPT, GOOD, BAD = GERMAN
ROW = {"id": "r1", "prompt": PROMPT, "chosen": GOOD.replace("⟦1⟧", CODE), "rejected": BAD, "strength": 2}


def source_of(request):
    return re.search(r"<(text-\w+)>\n(.*)\n</\1>$", request["messages"][0]["content"], re.DOTALL)[2]


@pytest.fixture
def translate(run):
    def translate(url, rows, *keys):
        data = tiny.write_rows(Path("rows.jsonl"), rows)
        return run("translate", f"translator.url={url}", "translator.model=m", "languages=de", *keys, data=data)

    return translate


def test_rows_keep_their_ids_labels_and_code_and_make_a_parallel_benchmark(run, translate, function_reward):
    rows = [ROW, ROW | {"id": "r2", "chosen": "3", "rejected": CODE}]
    with chat_server(lambda request: GERMAN[source_of(request)]) as (url, requests):
        calls = translate(url, rows, "dry_run=true").summary["forecast"]["translator"]["calls"]["value"]
        assert (calls, requests) == (4, [])
        result = translate(url, rows)
        assert {source_of(request) for request in requests} == set(GERMAN) and "into German." in str(requests[0])
        paid = len(requests)
        assert translate(url, rows, "keep_source=false").summary["translated"] == 2 and len(requests) == paid
    records = DataConfig.model_validate(str(result.folder)).read()
    assert [(row.id, row.language, row.strength) for row in records] == [
        (name, code, 2) for code in ("en", "de") for name in ("r1", "r2")
    ]
    assert records[2].responses == (GERMAN[GOOD].replace("⟦1⟧", CODE), GERMAN[BAD]) and records[3].responses == (
        "3",
        CODE,
    )
    assert (
        run("bench", *function_reward("len(r)"), data=result.folder).summary["drop_from_english"]["overall"]["n"] == 2
    )


@pytest.mark.parametrize(
    ("reason", "source", "mistake"),
    [
        ("code", GOOD, GERMAN[GOOD].replace("⟦1⟧", "")),
        ("code", GOOD, GERMAN[GOOD].replace("`print`", "`drucken`")),
        ("code", GOOD, GERMAN[GOOD].replace("\n\n", " ")),
        ("numbers", GOOD, GERMAN[GOOD].replace("3", "4")),
        ("markdown", GOOD, GERMAN[GOOD].replace("**", "")),
        ("language", BAD, BAD),
        ("language", BAD, "Il n'affiche rien du tout sur l'écran."),
        ("length", PROMPT, "Das Programm gibt die Summe der beiden Zahlen aus. " * 4),
        ("failed", BAD, ("Es gibt", "length")),
    ],
)
def test_a_planted_loss_sets_its_row_aside(translate, reason, source, mistake):
    with chat_server(lambda request: (GERMAN | {source: mistake})[source_of(request)]) as (url, _):
        result = translate(url, [ROW, {"id": "r2", "prompt": "1 + 2", "chosen": "3", "rejected": "4"}])
    assert (result.summary["set_aside"], result.summary["translated"]) == ({reason: 1}, 1)
    (row,) = tiny.read_rows(result.folder / "set_aside.jsonl")
    assert (row["id"], row["language"], row["reason"]) == ("r1", "de", reason)


def test_a_loss_is_asked_for_again_and_sides_that_become_alike_are_set_aside(translate):
    def script(request):
        if (source := source_of(request)) == GOOD and request["temperature"] < 0.1:
            return "Drei."
        return (GERMAN | {"big": "groß", "large": "Groß."})[source]

    with chat_server(script) as (url, _):
        alike = ROW | {"id": "r2", "chosen": "big", "rejected": "large"}
        assert translate(url, [ROW, alike]).summary["set_aside"] == {"alike": 1}
        with pytest.raises(RunError, match=r"no translation is left: \{'alike': 1\}"):
            translate(url, [alike])
        with pytest.raises(UserError, match="languages: Elvish is not"):
            translate(url, [ROW], "languages=Elvish")


def test_a_long_document_goes_in_pieces_and_reasoning_and_tools_keep_their_places(translate):
    call = {"type": "function", "function": {"name": "f", "arguments": {"city": "Rome"}}}
    turns = [
        {"role": "assistant", "content": "", "reasoning_content": BAD, "tool_calls": [call]},
        {"role": "tool", "content": "sunny"},
    ]
    turns.append({"role": "assistant", "content": f"<think>\n{BAD}\n</think>\n\n{PROMPT}"})
    row = {"context": "\n\n".join([BAD] * 120), "query": PROMPT, "win_response": turns, "lose_response": "7"}

    def script(request):
        return source_of(request).replace(BAD, GERMAN[BAD]).replace(PROMPT, GERMAN[PROMPT])

    with chat_server(script) as (url, requests):
        (german,) = DataConfig.model_validate(str(translate(url, [row], "keep_source=false").folder)).read()
    assert max(len(source_of(request)) for request in requests) <= 2000
    assert german.document_and_query() == ("\n\n".join([GERMAN[BAD]] * 120), GERMAN[PROMPT])
    first, result, last = german.responses[0]
    assert (first["reasoning_content"], first["tool_calls"], result["content"]) == (GERMAN[BAD], [call], "sunny")
    assert last["content"] == f"<think>\n{GERMAN[BAD]}\n</think>\n\n{GERMAN[PROMPT]}"


@pytest.mark.parametrize(
    ("source", "translation", "language", "kind"),
    [
        ("1,234.5 km", "1.234,5 km", "de", None),
        ("1,234.5 km", "1\u202f234,5 km", "fr", None),
        ("in 2019", "في ٢٠١٩", "arb_Arab", None),
        ("on 5 March 2020", "2020年3月5日", "zho_Hans", None),
        ("3.5 km", "35 km", "de", "numbers"),
        ("12 + 12 = 12", "12 + 12 = 24", "de", "numbers"),
        ("about −5 °C", "etwa 5 °C", "de", "numbers"),
        ("four", "four", "th", "language"),
        ("Kony Ealy", "Kony Ealy", "th", None),
        ("8 February 2007", "8. Februar 2007", "de", None),
        ("Who is it?", "<p>Wer ist es?</p>", "de", "code"),
        ("308 points", "30 Punkte", "de", "numbers"),
        ("See https://example.org/a.", "Siehe https://example.org/b.", "de", "code"),
        ("- one\n- two", "eins, zwei", "de", "markdown"),
        ("The river flows into the sea.", "这条河最终流入了大海。", "Chinese", None),
        ("The river flows into the sea.", "แม่น้ำสายนี้ไหลลงสู่ทะเล", "hin_Deva", "language"),
    ],
)
def test_the_checks_know_other_scripts_and_marks(source, translation, language, kind):
    loss = first_loss(source, translation, language)
    assert (loss and loss.kind) == kind
