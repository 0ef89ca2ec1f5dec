"""What a user's function returns does not depend on which other files the process has loaded."""

import sys
from pathlib import Path

import pytest

from prefloop.core.errors import UserError
from prefloop.core.user_code import load_function

IMPORTS_WHEN_CALLED = "def value():\n    from neighbour import VALUE\n    return VALUE\n"


@pytest.fixture(autouse=True)
def _search_path_is_restored(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def write(folder, source, value):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "neighbour.py").write_text(f"VALUE = {value}\n")
    Path(folder, "main.py").write_text(source)
    return f"{folder}/main.py:value"


def test_a_file_that_is_loaded_again_gets_its_neighbour_back():
    first, second = write("a", IMPORTS_WHEN_CALLED, 1), write("b", IMPORTS_WHEN_CALLED, 2)
    assert [load_function("key", target)() for target in (first, second, first)] == [1, 2, 1]
    assert load_function("key", first) is load_function("key", first)


def test_a_file_that_fails_does_so_again_and_leaves_no_neighbour_behind():
    broken = write("a", f"{IMPORTS_WHEN_CALLED}value() / 0\n", 1)
    for _ in range(2):
        with pytest.raises(UserError, match=r"^key: a/main\.py did not load: ZeroDivisionError.*line 4"):
            load_function("key", broken)
    assert load_function("key", write("b", IMPORTS_WHEN_CALLED, 2))() == 2
