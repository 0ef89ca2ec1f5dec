"""`join_to_words`, on rows in SQuAD's layout."""

from pathlib import Path
from random import Random

import pytest
import tiny

from prefloop.core.errors import UserError
from prefloop.data.sources import DataConfig


def read(rows, **keys):
    keys |= {"path": tiny.write_rows(Path("rows.jsonl"), rows), "columns": {"query": "question"}}
    return list(DataConfig.model_validate(keys).read())


def asked(*contexts, **columns):
    return [
        {"id": n, "context": text, "question": f"Q{n}?", "answers": {"text": ["x"]}} | columns
        for n, text in enumerate(contexts)
    ]


def documents(groups):
    return [group.document_and_query()[0] for group in groups]


def test_neighbours_are_joined_once_each_and_a_short_rest_joins_the_last_document():
    groups = read(asked("a b", "a b", "c d", "e f g h i", "j"), join_to_words=4)
    assert documents(groups) == ["a b\n\nc d"] * 3 + ["e f g h i\n\nj"] * 2
    assert [group.meta["query"] for group in groups] == [f"Q{n}?" for n in range(5)]


def test_languages_stay_apart_and_words_are_found_without_spaces():
    rows = asked("one", "two", language="en") + asked("我们喜欢音乐", "他来了", "她走了", language="zh")
    assert documents(read(rows, join_to_words=3))[:3] == ["one\n\ntwo", "one\n\ntwo", "我们喜欢音乐"]
    with pytest.raises(UserError, match=r"line 6: .* each language's rows together"):
        read(rows + rows, join_to_words=3)


@pytest.mark.parametrize("seed", range(10))
def test_every_row_keeps_its_place_and_its_passage_in_a_document_that_is_long_enough(seed):
    random = Random(seed)
    passages = [" ".join([f"w{n}"] * random.randint(1, 9)) for n in range(20)]
    rows = asked(*(passage for passage in passages for _ in range(random.randint(1, 3))))
    wanted = random.randint(1, 20)
    groups = read(rows, join_to_words=wanted)
    for row, group, document in zip(rows, groups, documents(groups), strict=True):
        assert group.id == row["id"] and document.split("\n\n").count(row["context"]) == 1
        assert len(document.split()) >= wanted
    # A sample is drawn from the joined rows.
    assert all(group in groups for group in read(rows, join_to_words=wanted, sample=5))


def test_rows_without_a_context_and_too_few_words_are_named(caplog):
    with pytest.raises(UserError, match="has no text in `context`"):
        read([{"question": "Why?"}], join_to_words=5)
    assert documents(read(asked("a b", "c"), join_to_words=5)) == ["a b\n\nc"] * 2
    assert "have only 3 words" in caplog.text
