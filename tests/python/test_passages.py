import base64
from types import SimpleNamespace

import numpy as np
import pytest

from fulmen.cli.passages import PassageFinder

K = 8


def find(document, reading, answering):
    """One token a character and one layer, which selects K positions from the given one on."""
    prompt = document + "Why?"
    finder = PassageFinder(prompt, range(len(document)), [(i, i + 1) for i in range(len(prompt))])
    starts = [reading] * (len(prompt) - 1 - finder.first_row) + [answering]
    capture = base64.b64encode(np.add.outer(starts, np.arange(K)).astype(np.int32).tobytes())
    return finder.find(capture, SimpleNamespace(selecting_layers=1, index_topk=K))


@pytest.mark.parametrize("stop", [". ", "\u3002", "\n\n"])
def test_only_the_sentence_whose_selection_rose_is_listed(stop):
    document = "".join(letter * 20 + stop for letter in "abcdefghij")
    (passage,) = find(document, reading=0, answering=document.index("d"))
    assert passage.text.startswith("d" * 20)
    assert (passage.reading, passage.answering) == (0, K / len(passage.text))


def test_text_without_sentences_is_cut_into_pieces():
    (passage,) = find("1,2,3\n" * 200, reading=0, answering=400)
    assert (passage.first_token, len(passage.text)) == (300, 300)


def test_an_unchanged_selection_lists_the_most_chosen_first():
    passages = find("Some words in a row. " * 20, reading=45, answering=45)
    assert (passages[0].first_token, passages[0].answering) == (42, passages[0].reading)
