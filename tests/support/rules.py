"""A judge that answers LongReward's questions by rule, from the words that texts share."""

import re

OPENINGS = {"Rate how helpful": "helpfulness", "Rate how logically": "logicality", "List the": "statements"}
OPENINGS |= {"Decide": "support", "The passage": "extract", "The notes": "completeness"}


def kind(request):
    opening = request["messages"][0]["content"]
    name = next(name for words, name in OPENINGS.items() if opening.startswith(words))
    return "supports" if name == "support" and "several statements" in opening else name


def fields(request):
    return dict(re.findall(r"<(\w+)>(.*?)</\1>", request["messages"][-1]["content"], re.DOTALL))


def sentences(text):
    return [found.strip(" -") for found in re.findall(r"[^\n.。]+[.。]?", text) if re.search(r"\w", found)]


def statements(response):
    """The reply that lists each sentence of a response as a statement."""
    return "\n".join(f"<statement>{sentence}</statement>" for sentence in sentences(response)) or "<none/>"


def supports(request, verdict):
    """The reply to a `support` or `supports` request, given `verdict(statement, evidence)` for one statement."""
    given = fields(request)
    if kind(request) == "support":
        return verdict(given["statement"], given["evidence"])
    lines = (line.split(": ", 1) for line in given["statement"].splitlines())
    return "\n".join(f"{label}: {verdict(statement, given['evidence'])}" for label, statement in lines)


def _terms(text):
    return set(re.findall(r"\d+|[^\W\d]{4,}", text.lower()))


def _share(text, within):
    return len(_terms(text) & _terms(within)) / max(1, len(_terms(text)))


def _support(statement, evidence):
    exact = " ".join(re.findall(r"\d+|(?<=[a-z] )[A-Z]\w+", statement))
    share = 0 if _terms(exact) - _terms(evidence) else _share(statement, evidence)
    label = "Fully supported" if share >= 0.8 else "Partially supported" if share >= 0.4 else "No support"
    return f"Of the statement's longer words, a share of {share:.2f} also stands in the evidence. [[{label}]]"


def judge(request):
    name, given = kind(request), fields(request)
    if name == "statements":
        return statements(given["response"])
    if name.startswith("support"):
        return supports(request, _support)
    if name == "extract":
        ranked = sorted(sentences(given["passage"].replace("\n", " ")), key=lambda line: -_share(given["query"], line))
        return " ".join(line for line in ranked[:5] if _share(given["query"], line)) or "<none/>"
    if name == "logicality":
        *earlier, last = sentences(given["response"]) or [""]
        rating = 0 if any(last.endswith(f": {line}") for line in earlier) else 10
    else:
        rating = 10 * _share(given["query" if name == "helpfulness" else "notes"], given["response"])
    return f"This follows from the words that the response shares with what it is held to.\nVerdict: [[{rating:.2f}]]"
