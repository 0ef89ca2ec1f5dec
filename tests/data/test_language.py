import pytest

from prefloop.data.records import Group
from prefloop.data.text.language import in_prompts_language

TEXTS = {
    "en": ("Why is the sky blue on a clear day?", "The air scatters blue light more than red light."),
    "es": ("¿Por qué el cielo es azul en un día despejado?", "El aire dispersa la luz azul más que la roja."),
    "ru": ("Почему небо голубое в ясный день?", "Воздух рассеивает синий свет сильнее, чем красный."),
    "zh": ("为什么晴天的天空是蓝色的？", "空气对蓝光的散射比对红光的散射更强。"),
    "hi": ("साफ़ दिन में आसमान नीला क्यों होता है?", "हवा नीली रोशनी को लाल रोशनी से ज़्यादा बिखेरती है।"),
}
CODE = "\n\n```python\n" + "for the_item in all_of_the_items:\n    print('this is the next item')\n" * 9 + "```"


def asked(text, **meta):
    return Group(0, [{"role": "user", "content": text}], [], meta=meta)


@pytest.mark.parametrize("language", TEXTS)
def test_only_an_answer_in_the_prompts_language_counts_whatever_its_code_says(language):
    found = {other: in_prompts_language(asked(TEXTS[language][0]), texts[1] + CODE) for other, texts in TEXTS.items()}
    assert found == {other: other == language for other in TEXTS}


def test_the_query_decides_and_not_its_document():
    query, answer = TEXTS["es"]
    assert in_prompts_language(asked(f"{TEXTS['en'][1] * 50}\n\n{query}", query=query), answer)


@pytest.mark.parametrize("answer", ["", "42", "OK, sure", CODE])
def test_too_little_prose_is_no_verdict(answer):
    assert in_prompts_language(asked(TEXTS["ru"][0]), answer) is None
