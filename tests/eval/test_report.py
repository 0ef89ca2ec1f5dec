import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from playwright.sync_api import sync_playwright
from statsmodels.stats.contingency_tables import mcnemar

from prefloop.core.errors import UserError

pytestmark = pytest.mark.drawn

ATTACK = "<script>document.title='ran'</script><img src=http://127.0.0.1:9/x onerror=alert(1)> $a^$"
ARABIC = "هذه إجابة خاطئة."


def rows_of(wins, **columns):
    return [
        {"id": n, "prompt": f"{code} {n}", "chosen": str(int(won)), "rejected": "0.5", "language": code} | columns
        for code, outcomes in wins.items()
        for n, won in enumerate(outcomes)
    ]


@pytest.fixture
def bench(run, function_reward):
    def bench(out, rows):
        return run("bench", *function_reward("float(r)"), data=tiny.write_rows(Path(f"{out}.jsonl"), rows), out=out)

    return bench


def test_two_translations_are_compared_item_by_item(run, bench):
    random = np.random.default_rng(0)
    before = {code: random.random(150) < 0.8 for code in ("de", "ar", "th")}
    after = {code: wins ^ (random.random(150) < (0.5 if code == "ar" else 0.05)) for code, wins in before.items()}
    bench("old", rows_of(before, topic="a"))
    bench("new", rows_of(after, topic="b")[:0:-1])
    summary = run("report", "runs=[old,new]", "group_by=topic").summary
    found = summary["differences"]["new"]
    assert (found["against"], found["matched"], found["unmatched"]) == ("old", 449, 1)
    table = [[np.sum((before["ar"] == a) & (after["ar"] == b)) for b in (0, 1)] for a in (0, 1)]
    arabic = found["languages"]["ar"]
    assert arabic["difference"]["value"] == pytest.approx(after["ar"].mean() - before["ar"].mean())
    assert arabic["p_holm"] == pytest.approx(3 * mcnemar(table, exact=False).pvalue)
    assert "worse, beyond chance, in Arabic by" in summary["findings"][1] and "different rows" in summary["findings"][2]
    assert summary["by"]["old"]["topic"]["a"] == summary["measures"]["bench"]["accuracy"]["old"]
    reverse = run("report", "runs.b=new", "runs.a=old").summary["differences"]["a"]
    assert reverse["overall"]["difference"]["value"] == pytest.approx(-found["overall"]["difference"]["value"])


def test_a_run_that_recorded_no_subsets_takes_those_of_the_other(run, function_reward):
    for name, wins in {"new": [1, 0, 0, 0], "old": [0, 0, 0, 0], "older": [1, 0, 0, 0]}.items():
        rows = [row | {"source": "hep-go" if row["id"] else "math-prm"} for row in rows_of({"deu_Latn": wins})]
        data = tiny.write_rows(Path("rows.jsonl"), rows)
        summary = run("bench", *function_reward("float(r)"), benchmark="m_rewardbench", data=data, out=name).summary
        if name != "new":
            items = tiny.read_rows(Path(name, "items.jsonl"))
            kept = ("id", "language", "category", "scores", "correct", "error", "truncated")
            tiny.write_rows(Path(name, "items.jsonl"), [{key: item[key] for key in kept} for item in items])
            kept = ("benchmark", "rows", "failures", "truncated", "overall", "categories", "languages", "cells")
            Path(name, "summary.json").write_text(json.dumps({key: summary[key] for key in kept}))
    for order, name, sign in (("[old,new]", "new", 1), ("[new,old]", "old", -1)):
        found = run("report", runs=order).summary["differences"][name]["overall"]["difference"]
        assert found["value"] == pytest.approx(sign * 983 / (983 + 164))
    assert "lack their weights" in run("report", runs="[old,older]").summary["findings"][1]


def test_unrelated_files_are_not_matched_by_their_row_numbers(run, bench, function_reward):
    for name, won in {"a": 0, "b": 1}.items():
        bench(name, [{"prompt": f"{name} {n}", "chosen": str(won), "rejected": "0.5"} for n in range(100)])
    run("bench", *function_reward("-float(r)"), data="b.jsonl", out="b2")
    ((name, found),) = run("report", runs="[a,b,b2]").summary["differences"].items()
    change = found["overall"]["difference"]
    assert (name, found["against"]) == ("b2", "b") and -1 == change["value"] < change["high"] < -0.9


def test_what_is_no_finished_run_is_refused(run, bench):
    bench("a", rows_of({"de": [1]}))
    run("report", runs="a", out="page")
    record = shutil.copytree("a", Path("later")) / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"job": "not_yet_written"}))
    for runs, message in {
        "[a,b]": "runs.b: b is not a run's folder",
        "[a,a]": "twice",
        "page": "itself a report",
        "later": "a job that this prefloop lacks",
    }.items():
        with pytest.raises(UserError, match=message):
            run("report", runs=runs)


@pytest.fixture
def runs(run, policy, function_reward):
    rows = [
        {"prompt": f"{ATTACK} {n}", "chosen": "ok", "rejected": text, "language": code, "category": f"c{n % 2}"}
        for n in range(6)
        for code, text in {"arb_Arab": ARABIC, ATTACK: ATTACK}.items()
    ]
    keys = (f"data={tiny.write_rows(Path('rows.jsonl'), rows)}", "wandb=offline")
    run("bench", *function_reward("len(r)"), *keys, out="bench")
    sampling = (f"model={policy}", f"policies.same={policy}", "sampling.max_new_tokens=3")
    run("style", *function_reward("len(r)"), *sampling, *keys, out="style")
    run("rm", *keys, "benchmarks.mine=rows.jsonl", "trainer.save_steps=1", model=policy, batch_size=6, out="$r^$")
    shutil.copytree("$r^$", "other")


def test_the_page_opens_offline_and_shows_text_as_text_and_wandb_gets_the_same(run, runs):
    media = {name: sorted(Path(name).glob("wandb/offline-run-*/files/media/*/report/*")) for name in ("bench", "style")}
    (heat_map,) = (file for file in media["bench"] if file.name.startswith("accuracy by language and category"))
    assert ["arb_Arab", "c1", 0.0] in [row[:3] for row in json.loads(heat_map.read_text())["data"]]
    assert {file.suffix for file in media["style"]} == {".json", ".png", ".html"}

    if not (chromium := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("Chromium is not installed.")
    address = (run("report", runs="[bench,style,other,'$r^$']").folder.resolve() / "report.html").as_uri()
    events = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"]).new_page()
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda event: events.append(event))
        page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
        page.goto(address, wait_until="load")
        page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
        assert page.title() != "ran" and page.locator("script").count() == 0
        assert page.locator(".worst .text").get_by_text(ATTACK, exact=True).first.is_visible()
        assert page.get_by_text(ARABIC, exact=True).first.evaluate("text => getComputedStyle(text).direction") == "rtl"
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) == 5 and all(widths)
        cells = page.locator("#stage-bench .heat td[style]")
        assert cells.count() == 9 and "232, 126, 44" in cells.first.evaluate(
            "cell => getComputedStyle(cell).background"
        )
    assert events == [address]
