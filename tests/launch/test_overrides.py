"""Values on the command line that Hydra's grammar would take only in quotes."""

import pytest

from prefloop.launch.overrides import parse


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[résultats]", ["résultats"]),
        ("[runs/mon essai, 结果/一,l'été]", ["runs/mon essai", "结果/一", "l'été"]),
        ("[run (2),lr=1,R&D #1,~/a]", ["run (2)", "lr=1", "R&D #1", "~/a"]),
        ("{é:[1,0.5,null,true,٣],b:'à, b'}", {"é": [1, 0.5, None, True, "٣"], "b": "à, b"}),
        ("Français", "Français"),
        ("[100%,%41,a%C3%A9é]", ["100%", "%41", "a%C3%A9é"]),
        (r"[a\(1\),'it\'s',${é.b},int(2.5)]", ["a(1)", "it's", "${é.b}", 2]),
    ],
)
def test_any_text_is_a_value(text, value):
    assert parse([f"key={text}"]) == [[("key", value)]]


def test_a_sweep_over_such_values():
    assert parse(["key=é 1,[ü,%41]"], multirun=True) == [[("key", "é 1")], [("key", ["ü", "%41"])]]


def test_a_report_of_runs_with_such_names(run, preferences):
    for name in ("résultats", "essai (2)"):
        run("inspect", data=preferences, out=name)
    assert list(run("report", "runs=[résultats,essai (2)]").summary["runs"]) == ["résultats", "essai (2)"]
