import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefloop.data.text.segmentation import chunks, sentences, words

THAI = ["ประภาคารแห่งนี้สร้างด้วยหินแกรนิตในปี 1903 โดยช่างท้องถิ่น ", "ผึ้งผสมเกสรในสวนผลไม้ทุกเดือนพฤษภาคม"]


@pytest.mark.parametrize(
    "expected",
    [
        ["灯塔建于1903年。", "它是花岗岩的吗？", "是的！"],
        ["هل جاء؟ ", "نعم، جاء أمس."],
        THAI,
        ["Mr. Brown paid 3.5 dollars for\nthe 😀 book.\n\n", "1. It was late.\n", "2. It rained."],
    ],
)
def test_sentences(expected):
    assert sentences("".join(expected)) == expected


def test_words_in_scripts_without_spaces():
    assert words("ผึ้งผสมเกสร, 我们喜欢音乐!") == ["ผึ้ง", "ผสม", "เกสร", "我们", "喜欢", "音乐"]


def test_a_chunk_ends_with_a_sentence_if_it_can_and_else_with_a_word():
    text = "我们喜欢音乐。" * 6
    assert chunks(text, range(len(text)), 16) == ["我们喜欢音乐。" * 2] * 3
    text = "ผึ้งผสมเกสร" * 9
    assert {word for chunk in chunks(text, range(len(text)), 17) for word in words(chunk)} == {"ผึ้ง", "ผสม", "เกสร"}


@given(st.text("ab. \n。ก้😀؟", max_size=200), st.integers(1, 3), st.integers(1, 3), st.integers(8, 20))
def test_no_character_is_lost_and_no_chunk_is_too_long(text, step, repeats, size):
    """A token has `step` characters, and a character may take several tokens."""
    starts = [start for start in range(0, len(text), step) for _ in range(repeats)]
    found = chunks(text, starts, size)
    assert "".join(found) == text == "".join(sentences(text))
    assert all(0 < len(chunk) * repeats <= (size + repeats) * step for chunk in found)
