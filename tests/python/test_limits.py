"""Input past a limit is refused by name, within a memory cap. `make bench NAME=limits` times the same commands."""

import pytest
from support import GLM, all_pages_free, greedy, load, refused, repeatable

from bench.oversized import CASES, run_capped
from fulmen.generation import Generation

# They wait for the real limit; test_chat.py shortens it.
SLOW = {"template time", "template arithmetic"}


@pytest.mark.parametrize("name", sorted(CASES.keys() - SLOW))
def test_a_command_refuses_it(name, tmp_path):
    result = run_capped(CASES[name].words(tmp_path))
    assert result.returncode == 1, result.stderr
    message = result.stderr.splitlines()[-1]
    assert message.startswith("fulmen: error: ")
    assert CASES[name].refusal in message
    assert len(message) < 1000


def test_the_replies_of_a_batch_share_one_limit():
    engine = load(GLM)
    count = engine.info.max_reply_bytes // (10_000 * (1 + 264) * 256) + 1
    options = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 264, "stream": True}
    with refused(f"these {count} replies", "split the batch"):
        engine.generate(None, greedy(1), [[1] * 10_000] * count, **options)
    assert all_pages_free(engine)


def test_a_long_name_or_list_in_a_request_is_refused_briefly():
    engine = load(GLM)
    with refused("unknown sampling parameter 'xxx") as refusal:
        engine.generate("a", {"x" * 10**7: 1})
    assert len(str(refusal.value)) < 1000
    with refused("the length of stop_token_ids", "264"):
        engine.generate("a", {"stop_token_ids": [1] * 1000})


def test_a_step_looks_at_no_more_of_a_long_queue_than_can_run(monkeypatch):
    prompts = [f"{number} " * (1 + number % 5) for number in range(200)]
    sampling = greedy(12, stop=list("aeiou"))
    expected = [repeatable(reply) for reply in load(GLM).generate(prompts, sampling)]
    engine = load(GLM, max_running_requests=4, page_size=4, max_total_tokens=64)
    update, updates = Generation.update, []
    monkeypatch.setattr(Generation, "update", lambda self: updates.append(self) or update(self))
    assert [repeatable(reply) for reply in engine.generate(prompts, sampling)] == expected
    assert engine.stats.preemptions > 0
    assert len(updates) < 6 * engine.stats.generated_tokens
