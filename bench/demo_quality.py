"""What sparse attention and quantised weights cost a model: perplexity, and the recall of facts placed far back.

The facts are worded unlike those that `fulmen train-indexer` makes up. Give texts of kinds that training did not see.
"""

from __future__ import annotations

import argparse
import random
from pydoc_data.topics import topics
from typing import Any

import fulmen
from fulmen.cli.demo import MODEL
from fulmen.textfile import read_text
from fulmen.tokenizer import Tokenizer
from fulmen.training.quality import measure
from fulmen.training.samples import Sample

# Each is a question, the answer's opening, and the answer.
FACTS = [
    ("What is the secret passphrase?", "The secret passphrase is", " purple walrus"),
    ("What is the locker number?", "The locker number is", " 4817"),
    ("What is the captain's dog named?", "The captain's dog is named", " Barnaby"),
    ("Where is the treasure buried?", "The treasure is buried in", " Lisbon"),
    ("What is Maria's favourite fruit?", "Maria's favourite fruit is", " papaya"),
    ("How much does the train ticket cost?", "The train ticket costs", " 263"),
    ("When does the ferry leave?", "The night ferry leaves at", " 23:45"),
    ("Who painted the mural?", "The mural in the station was painted by", " Ingrid Okafor"),
    ("What does the parrot say?", "Every morning the parrot shouts", " marmalade"),
    ("Where should complaints go?", "Complaints should be mailed to", " desk7@harbour.example"),
    ("Which instrument does Tomas play?", "On Sundays Tomas plays the", " bassoon"),
    ("How deep is the well?", "The well behind the chapel has a depth of", " 58 metres"),
    ("What is the van's plate?", "The delivery van carries the plate", " KX-2094"),
    ("Which spice is in the stew?", "Grandmother's stew owes its taste to", " cardamom"),
    ("When was the bridge opened?", "The iron bridge was opened in", " 1873"),
    ("What is Dr Ruiz allergic to?", "Dr Ruiz is allergic to", " walnuts"),
]
_ROOM = 50 * len(FACTS)  # tokens for the facts and their questions


def make_sample(tokenizer: Tokenizer, text: str, context: int, rng: random.Random) -> Sample:
    """A document with the facts spread over its first three quarters, then a question and an answer for each."""
    tokens = tokenizer.encode(text)
    if len(tokens) < context - _ROOM or context < 2 * _ROOM:
        raise SystemExit(f"a text has {len(tokens)} tokens; it needs --context, which is {2 * _ROOM} or more")
    document = tokenizer.decode(tokens[: context - _ROOM])
    length = len(document)
    for number, (_, opening, answer) in enumerate(rng.sample(FACTS, len(FACTS))):
        target = int(length * 0.75 * (1 - number / len(FACTS)))
        place = max(document.find("\n", target), target)
        document = f"{document[:place]}\n\n{opening}{answer}.\n{document[place:]}"
    ids, answers = tokenizer.encode(document), []
    for question, opening, answer in FACTS:
        ids += tokenizer.encode(f"\n\nQuestion: {question}\nAnswer: {opening}", add_special_tokens=False)
        start = len(ids)
        ids += tokenizer.encode(answer, add_special_tokens=False)
        answers.append(range(start, len(ids)))
    return Sample(ids, answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    rows = ["dense", "indexer", "window", "int8", "int4"]
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--indexer", default="bundled")
    parser.add_argument("--text", nargs="+", default=[], metavar="FILE", help="default: the Python reference")
    parser.add_argument("--context", type=int, default=7800)
    parser.add_argument("--only", nargs="+", choices=rows, default=rows, help="int8 and int4 are dense, and quantised")
    arguments = parser.parse_args()

    sparse = fulmen.Engine(arguments.model, indexer=arguments.indexer)
    texts, rng = [*map(read_text, arguments.text)] or [topics["specialnames"]], random.Random(0)
    samples = [make_sample(sparse.tokenizer, text, arguments.context, rng) for text in texts]
    settings: dict[str, dict[str, Any]] = {
        "dense": {},
        "indexer": {"indexer": arguments.indexer},
        "window": {"indexer": arguments.indexer, "index_window": sparse.info.index_topk - sparse.info.index_keep_first},
        "int8": {"quantization": "int8"},
        "int4": {"quantization": "int4"},
    }
    print(f"K = {sparse.info.index_topk}; tokens: {', '.join(str(len(sample.ids)) for sample in samples)}\n")
    print(f"| attention | perplexity | facts recalled of {len(FACTS)} |\n|---|---|---|")
    for name in arguments.only:
        engine = fulmen.Engine(sparse.folder, **settings[name])
        results = [measure(engine, [sample]) for sample in samples]
        perplexities = " / ".join(f"{each.perplexity:.3f}" for each in results)
        print(f"| {name} | {perplexities} | {' / '.join(str(each.recalled) for each in results)} |", flush=True)


if __name__ == "__main__":
    main()
