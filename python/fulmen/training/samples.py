"""Texts cut into samples, with made-up facts that are said twice so that the heads which copy have work to do."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass

from fulmen._core import Error
from fulmen.tokenizer import Tokenizer

_TOKENS_FOR_A_FACT = 250
_SYLLABLES = [first + last for first in "bdfgklmnprstvz" for last in ("a", "e", "i", "o", "u", "an", "or", "el")]
_OWNERS = ("the baker", "our neighbour", "the old mill", "the second team", "my aunt", "the library", "the night shift")
_TRAITS = (
    "motto",
    "code word",
    "serial number",
    "nickname",
    "colour",
    "home town",
    "best score",
    "supplier",
    "partner",
)
# How a fact opens, and the question that it answers.
_FORMS = (
    ("The {trait} of {owner} is", "What is the {trait} of {owner}?"),
    ("As for {owner}, the {trait} was", "Do you remember the {trait} of {owner}?"),
    ("Everyone knows {owner} by the {trait}", "By which {trait} is {owner} known?"),
    ("{owner}: {trait} =", "Look up {owner}, {trait}."),
)


@dataclass(frozen=True)
class Sample:
    ids: list[int]
    answers: list[range]  # where a fact's value is said again

    @property
    def recalling_rows(self) -> list[int]:
        """Those that predict an answer's tokens."""
        return [position - 1 for answer in self.answers for position in answer]


def _name(rng: random.Random) -> str:
    return "".join(rng.choices(_SYLLABLES, k=rng.randint(2, 3))).capitalize()


def _fact(tokenizer: Tokenizer, words: Sequence[str], rng: random.Random) -> tuple[list[int], list[int], list[int]]:
    """Its first telling, what leads up to the second, and its value."""
    owner = rng.choice([rng.choice(_OWNERS), _name(rng), f"the {rng.choice(words)} project"])
    trait = rng.choice([rng.choice(_TRAITS), rng.choice(words)])
    opening, question = (form.format(owner=owner, trait=trait) for form in rng.choice(_FORMS))
    value = rng.choice([str(rng.randrange(100, 10**6)), _name(rng), " ".join(rng.choices(words, k=rng.randint(1, 3)))])
    lead = rng.choice([f"\n\n{opening}", f"\n\nQ: {question}\nA: {opening}", f"\n\n{question} {opening}"])
    first, second, answer = (
        tokenizer.encode(text, add_special_tokens=False) for text in (f"\n\n{opening} {value}.\n\n", lead, f" {value}")
    )
    return first, second, answer


def _with_facts(tokenizer: Tokenizer, document: list[int], context: int, rng: random.Random) -> Sample:
    words = sorted({word for word in tokenizer.decode(document).split() if word.isalpha() and len(word) > 3}) or [
        "word"
    ]
    insertions: list[tuple[float, list[int], int]] = []
    room = context - len(opening := tokenizer.encode(""))
    for _ in range(max(context // _TOKENS_FOR_A_FACT, 1)):
        first, lead, answer = _fact(tokenizer, words, rng)
        second = lead + answer + tokenizer.encode(".\n\n", add_special_tokens=False)
        if len(first + second) < room - context // 4:
            room -= len(first + second)
            place = rng.uniform(0, 0.7)
            insertions += [(place, first, 0), (rng.uniform(place + 0.25, 1), lead + answer, len(answer))]
            insertions.append((insertions[-1][0], second[len(lead + answer) :], 0))
    ids, answers, taken = opening, [], 0
    for place, tokens, answer_tokens in sorted(insertions, key=lambda insertion: insertion[0]):
        ids += document[taken : (taken := int(place * room))] + tokens
        if answer_tokens:
            answers.append(range(len(ids) - answer_tokens, len(ids)))
    return Sample(ids + document[taken:room], answers)


def make_samples(tokenizer: Tokenizer, texts: Sequence[str], context: int, most: int, seed: int) -> list[Sample]:
    """Up to `most` stretches of the texts, evenly spread and in a random order. No two overlap."""
    text = "\n\n".join(texts)
    # Only the stretches that are used get tokenised, so the texts may be of any size.
    count = min(most, len(text) // context)
    while count >= 2:
        stride = len(text) // count
        stretches = (text[start : start + min(stride, 16 * context)] for start in range(0, count * stride, stride))
        documents = [tokenizer.encode(stretch, add_special_tokens=False)[:context] for stretch in stretches]
        if (shortest := min(map(len, documents))) == context:
            rng = random.Random(seed)
            rng.shuffle(documents)
            return [_with_facts(tokenizer, document, context, rng) for document in documents]
        count = min(count - 1, max(count * shortest // context, 2))
    raise Error(
        f"the text has {len(text):,} characters, too few for two samples of {context:,} tokens, one of them held out; "
        "give more text, or lower --context"
    )
