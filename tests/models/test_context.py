import asyncio
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from prefloop.core.context import JobContext, changed_context, current_context, thread_pool
from prefloop.llm.background import result_of
from prefloop.models.chat.tokens import load_tokenizer
from prefloop.models.loading import sharding
from prefloop.models.loading.hub import is_trusted, remote_code
from prefloop.rewards.serving.batcher import Batcher


def test_a_change_ends_with_its_block_and_leaves_the_other_fields():
    with changed_context(devices=2):
        with pytest.raises(KeyError), remote_code(True), sharding.zero3({"stage": 3}, 0.5):
            assert (current_context().devices, is_trusted(), sharding.is_active()) == (2, True, True)
            raise KeyError
        assert current_context() == JobContext(devices=2)
    assert current_context() == JobContext()


def test_jobs_in_two_threads_do_not_see_each_others_settings():
    both = threading.Barrier(2, timeout=60)

    def job(trusted):
        with remote_code(trusted):
            both.wait()
            seen = is_trusted()
            both.wait()
        return seen

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(job, [True, False])) == [True, False]


@pytest.mark.parametrize("trusted", [True, False])
def test_the_threads_that_work_for_a_job_have_its_context(trusted):
    async def in_the_background():
        return is_trusted()

    class Reward:
        def score(self, groups):
            return [is_trusted() for _ in groups]

    with remote_code(trusted), thread_pool(1) as pool:
        assert pool.submit(is_trusted).result() is trusted
        assert result_of(in_the_background()) is trusted
        batcher = Batcher(Reward())
    assert asyncio.run(batcher.score(["a group"])) == [trusted]  # A server may give each request an empty context.


def test_a_tokenizer_is_read_again_after_its_folder_has_changed(policy):
    folder = shutil.copytree(policy, "model")
    assert load_tokenizer(folder).token_to_id("a new word") is None
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["a new word"])
    tokenizer.save_pretrained(folder)
    assert load_tokenizer(folder).token_to_id("a new word") == len(tokenizer) - 1
