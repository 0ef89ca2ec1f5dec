import math

import pytest
import tiny

from prefloop.llm.background import result_of
from prefloop.rewards.longreward.lexical import Bm25
from prefloop.rewards.longreward.retrieval import Retriever, RetrieverConfig


def evidence(text, statements, **keys):
    document = Retriever(RetrieverConfig(**keys)).document(text)
    chunks = result_of(document.evidence())
    return ["".join(chunks[place] for place in places) for places in result_of(document.nearest(statements))]


@pytest.mark.slow
def test_evidence_is_found_across_languages():
    text = "灯塔是用花岗岩建造的。" * 4 + " ผึ้งผสมเกสรในสวนผลไม้" * 4 + " للكمان أربعة أوتار." * 4
    statements = ["The lighthouse was built of granite.", "Bees pollinate the orchard.", "The violin has four strings."]
    found = evidence(text, statements, chunk_tokens=16, top_k=1)
    assert [word in chunk for word, chunk in zip(("灯塔", "ผึ้ง", "أوتار"), found, strict=True)] == [True] * 3


def test_bm25_matches_a_hand_calculation():
    # Lengths 3, 1 and 2, so the mean is 2. "red" is in one chunk of three, twice, and "fox" is in two.
    red, fox = math.log(1 + 2.5 / 1.5), math.log(1 + 1.5 / 2.5)
    long, short = 1.5 * (0.25 + 0.75 * 3 / 2), 1.5 * (0.25 + 0.75 / 2)
    expected = [red * 2 / (2 + long) + fox / (1 + long), fox / (1 + short), 0]
    assert Bm25(["Red fox, red.", "Fox", "blue jay"]).scores(["A red fox?"])[0] == pytest.approx(expected)


def test_a_rare_word_finds_its_chunk_among_many_of_the_same_meaning():
    text = " ".join(f"Valve XK{number} was replaced by the night shift." for number in range(4100, 4160))
    (found,) = evidence(text, ["Valve XK4137 was replaced."], chunk_tokens=16, top_k=1)
    assert "XK4137" in found


@pytest.mark.parametrize("text", ["", "…" * 900, "word"])
def test_a_document_or_a_statement_without_words_is_no_error(text):
    assert all(found in text for found in evidence(text, ["?!", "other"], search="lexical", chunk_tokens=8, top_k=1))


@pytest.mark.slow
@pytest.mark.parametrize("language", ["en", "zh", "de", "ar", "th"])
def test_the_evidence_holds_xquads_answers(real_data, language):
    rows = tiny.read_rows(real_data / "long" / f"xquad_{language}.jsonl")
    found = [evidence(row["context"], [f"{row['query']} {row['answer']}"], search="lexical") for row in rows[:5]]
    assert [row["answer"] in evidence[0] for row, evidence in zip(rows, found, strict=False)] == [True] * 5
