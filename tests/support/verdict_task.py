"""An easy task for a generative reward model: one response says yes, and is much better than one that says no."""

from random import Random


def rows(count, start=0, **more):
    for index in range(start, start + count):
        random = Random(index)
        good, bad = ("yes " * random.randint(12, 16)).strip(), ("no " * random.randint(12, 16)).strip()
        score = random.choice([-3, 3])
        yield {
            "id": index,
            "context": f"Is {index} ready?",
            "response1": good if score < 0 else bad,
            "response2": bad if score < 0 else good,
            "overall_preference": score,
            "individual_preference": [{"score": score, "reasoning": "So:"}],
        } | more
