import random
import tempfile
import tracemalloc

import psutil
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from prefloop.core import store
from prefloop.core.errors import RunError
from prefloop.core.store import Lazy, stored
from prefloop.data.sources import DataConfig
from prefloop.models.chat.template import ChatTemplate
from prefloop.train.engine.tokenised import tokenise

VALUES = st.recursive(st.none() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3), max_leaves=5)


@pytest.fixture
def file_sizes(monkeypatch):
    """The size of each file that is mapped."""
    sizes, stock = [], store.mmap.mmap

    def noted(*args, **kwargs):
        sizes.append(len(pages := stock(*args, **kwargs)))
        return pages

    monkeypatch.setattr(store.mmap, "mmap", noted)
    return sizes


def documents(path, pairs_each):
    texts = (" ".join(random.Random(index).choices(["with", "class", "a", "中文"], k=20_000)) for index in range(2))
    rows = (
        {"context": text, "query": "Why?", "win_response": f"Yes {pair}", "lose_response": "No"}
        for text in texts
        for pair in range(pairs_each)
    )
    return DataConfig.model_validate(tiny.write_rows(path, rows))


@given(st.lists(st.tuples(st.sampled_from([None, "a", ["a"], 1, 1.0, True]) | VALUES, VALUES)), st.slices(8))
def test_stored_items_read_as_the_list_does(items, part):
    found = stored(iter(items))
    assert repr(list(found)) == repr([found[index - len(items)] for index in range(len(found))]) == repr(items)
    assert found[part] == items[part]


def test_a_fault_while_making_an_item_is_not_taken_for_the_end():
    with pytest.raises(IndexError):
        list(Lazy(lambda index: [0][index], range(2)))


def test_a_document_is_stored_once_as_text_and_as_tokens(tmp_path, file_sizes):
    chat = ChatTemplate(tiny.save(tmp_path / "model", max_position_embeddings=131_072))
    for pairs_each in (1, 10):
        pairs = tokenise("data", documents(tmp_path / "rows.jsonl", pairs_each).read(), chat.for_policy)
        assert len(pairs) == 2 * pairs_each
        assert len(pairs[-1].tokens.prompt) > 20_000
    text, tokens, more_text, more_tokens = file_sizes
    assert text < more_text < 1.05 * text
    assert tokens < more_tokens < 1.05 * tokens


def test_reading_through_a_store_leaves_little_of_it_resident():
    items = stored((index.to_bytes(4) * 25_000, index) for index in range(2000))  # 200 MB.
    before = psutil.Process().memory_info().rss
    assert sum(len(document) for document, _ in items) == 2000 * 100_000
    assert psutil.Process().memory_info().rss - before < 40e6


@pytest.mark.parametrize("job", ["inspect", "score", "pairs", "bench"])
def test_a_job_holds_only_some_of_the_documents_at_a_time(run, tmp_path, function_reward, job):
    def peak(count):
        rows = (
            {"id": index, "prompt": f"{index}" + "x" * 100_000, "chosen": "yes", "rejected": "no"}
            for index in range(count)
        )
        keys = [f"data={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}"]
        keys += [] if job == "inspect" else function_reward("len(r)")
        if job == "pairs":
            samples = ({"id": index, "response": text} for index in range(count) for text in ("a", "bb"))
            keys.append(f"samples={tiny.write_rows(tmp_path / 'samples.jsonl', samples)}")
        tracemalloc.start()
        try:
            assert run(job, *keys).summary["rows"] == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    run("inspect", data=tiny.write_rows(tmp_path / "imports.jsonl", tiny.preference_rows()))
    assert peak(400) - peak(100) < 300 * 100_000 / 5


def test_a_temporary_folder_that_cannot_be_written_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(RunError, match=r"missing.*TMPDIR"):
        stored([("a", 1)])
