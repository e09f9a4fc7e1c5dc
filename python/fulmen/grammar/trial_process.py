"""The process in which a grammar is tried first: a line of JSON in, a line of JSON out.

llguidance bounds most of its work, but a long chain of rules overflows its stack, and the converter from GBNF has no
bounds. This is run by its path, and imports nothing of fulmen's.
"""

import json
import resource
import signal
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

_STACK_BYTES = 1 << 20  # less than the threads have that will use the grammar
_LONGEST_PROBLEM = 400


def _answer(task: str, text: str, tokenizer: LLTokenizer) -> dict[str, str]:
    try:
        if task == "convert":
            return {"text": any_to_lark(text)}
        matcher = LLMatcher(tokenizer, text, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()
        problem = matcher.get_error()
    except Exception as error:
        problem = str(error) or type(error).__name__
    return {"problem": problem[:_LONGEST_PROBLEM]} if problem else {"text": ""}


def _serve() -> None:
    tokenizer = LLTokenizer("byte")
    for line in sys.stdin.buffer:
        task, text, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # which ends the process
        answer = _answer(task, text, tokenizer)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=_serve)
    thread.start()
    thread.join()
