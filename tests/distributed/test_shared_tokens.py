"""Ranks share the tokenising of a job's rows."""

import pytest
import tiny
import weights

from prefloop.core.errors import UserError


@pytest.mark.parametrize("writable", [True, False])
def test_each_row_is_tokenised_by_one_rank_and_later_by_none(
    run, on_two_ranks, policy, preferences, tmp_path, writable
):
    if not writable:
        (tmp_path / ".cache").write_text("a file")
    keys = [f"model={policy}", f"data={preferences}", "batch_size=8", *weights.trainer_keys(optim="sgd")]
    first, second = (on_two_ranks("rm", *keys, out=out, probe="tokenised_rows") for out in ("first", "second"))
    shares = [[0, 1, 2, 6, 7], [3, 4, 5]]
    assert list(map(sorted, first.summary["seen"])) == shares
    assert list(map(sorted, second.summary["seen"])) == ([[], []] if writable else shares)
    alone = tiny.read_rows(run("rm", *keys, out="alone").folder / "metrics.jsonl")[0]
    for result in (first, second):
        assert tiny.read_rows(result.folder / "metrics.jsonl")[0]["loss"] == pytest.approx(alone["loss"], abs=1e-5)


@pytest.mark.slow
def test_a_row_that_fails_on_the_second_rank_is_named_by_the_first(on_two_ranks, policy, preferences, tmp_path):
    refusal = "{% if 'item 4' in messages[0].content %}{{ raise_exception('no') }}{% endif %}"
    (tmp_path / "refusing.jinja").write_text(refusal + tiny.CHATML)
    with pytest.raises(UserError, match="row 4: the chat template"):
        on_two_ranks("rm", model=policy, data=preferences, chat_template="refusing.jinja", probe="tokenised_rows")
