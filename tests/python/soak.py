"""Many unruly clients against one `fulmen serve`, whose pool is too small for them. `make soak` runs it for 20 minutes.

Every reply, whole or cut short, is compared with the same request's reply from an engine that runs nothing else.
"""

import argparse
import base64
import hashlib
import json
import random
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from serving import Client, answer, events
from support import CAPTURE, GLM, greedy, repeatable

import fulmen

MANNERS = ["whole"] * 3 + ["stream"] * 2 + ["batch", "openai", "chat", "slow", "dropped", "abandoned", "aborted"]
# Each of these once stalled or exhausted the server. They are costly, so they come at every fifth call.
GREEDY_MANNERS = ["scoring", "raw", "silent", "oversized", "endless"]
POOL = {"page_size": 8, "max_total_tokens": 1280, "chunked_prefill_size": 128, "context_length": 1024}
LIMITS = {"reply_memory_bytes": "4MiB", "capture_memory_bytes": "128KiB", "max_connections": 200}
# Pools and heaps fill during the first quarter. From the second to the last, a full run makes some 20,000 calls, so 3%
# of a 100 MiB server is 160 bytes a call, which is less than any record of a request that could leak.
MOST_GROWTH = 0.03
# A slower leak shows as a rise in every quarter. Python takes memory in arenas of this many MiB, so less is no trend.
ARENA_MIB = 1
OVERSIZED = [b'{"input_ids": [%b1]}' % (b"1," * 2**21), b'{"text": "%b"}' % (b"ab " * 2**20)]


def draw_request(number):
    draw = random.Random(number)
    opening = random.Random(number % 5).choices("abcdefgh ", k=draw.choice([0, 20, 100, 300]))
    rest = draw.choices("ijklmnop ", k=draw.randint(1, draw.choice([10, 10, 60, 60, 400])))
    sampling = {"max_new_tokens": draw.randint(1, draw.choice([8, 40, 300])), "ignore_eos": True}
    sampling |= draw.choice([{"temperature": 0}, {"temperature": 0.8, "top_p": 0.9, "seed": number}])
    if draw.random() < 0.1:
        sampling["stop"] = ["e", "~"]
    capture = {"return_indexer_topk": True, "return_routed_experts": draw.random() < 0.5}
    extras = [
        {},
        {},
        capture | {"indexer_topk_start_len": draw.randrange(len(rest))},
        capture | {"indexer_topk_format": "trace"},
        {"return_logprob": True, "top_logprobs_num": 2},
        {"return_logprob": True, "logprob_start_len": len(opening)},
    ]
    return {"text": "".join(opening + rest), "sampling_params": sampling, **draw.choice(extras)}


def digest(reply):
    """Of all that must not vary. A trace's bytes depend on the page size, but its rows do not."""
    meta = repeatable(reply)["meta_info"]
    if "trace" in meta:
        trace = fulmen.Trace.from_bytes(base64.b64decode(meta["trace"]))
        meta["trace"] = hashlib.sha256(trace.to_array().tobytes() + trace.experts.tobytes()).hexdigest()
    return hashlib.sha256(json.dumps([reply["text"], reply["output_ids"], meta], sort_keys=True).encode()).hexdigest()


class Alone:
    """The reference: one request at a time, with no prefix cache, no chunks and no preemption."""

    def __init__(self, model):
        self._engine = fulmen.Engine(model, threads=1, disable_radix_cache=True, chunked_prefill_size=1024, **CAPTURE)
        self._lock = threading.Lock()
        self._known = {}
        self.chats = (Path(model) / "chat_template.jinja").exists()

    def reply(self, number, chat=False):
        with self._lock:
            if (number, chat) not in self._known:
                request = draw_request(number)
                text = request.pop("text")
                if chat:
                    request = {"sampling_params": request["sampling_params"]}
                    request["input_ids"] = self._engine.encode_chat([{"role": "user", "content": text}])
                reply = self._engine.generate(None if chat else text, **request)
                self._known[number, chat] = {"digest": digest(reply), "text": reply["text"], "ids": reply["output_ids"]}
            return self._known[number, chat]

    def digest(self, request):
        with self._lock:
            if (key := json.dumps(request)) not in self._known:
                fields = dict(request)
                self._known[key] = digest(self._engine.generate(fields.pop("text"), **fields))
            return self._known[key]


class User:
    flooding = threading.Lock()

    def __init__(self, client, alone, seed, requests):
        self.client, self.alone, self.draw, self.requests = client, alone, random.Random(seed), requests
        self.done = Counter()

    def run(self, stop, deadline, least):
        try:
            while not stop.is_set() and (time.monotonic() < deadline or self.done.total() < least):
                manner = self.draw.choice(GREEDY_MANNERS if self.draw.random() < 0.2 else MANNERS)
                number = self.draw.randrange(self.requests)
                getattr(self, manner)(number, draw_request(number))
                self.done[manner] += 1
        except BaseException:
            stop.set()
            raise
        return self.done

    def check(self, number, reply):
        expected = self.alone.reply(number)
        if (reply["meta_info"]["finish_reason"] or {"type": "abort"})["type"] == "abort":
            assert reply["output_ids"] == expected["ids"][: len(reply["output_ids"])], f"request {number}"
        else:
            assert digest(reply) == expected["digest"], f"request {number}"

    def check_whole(self, number, reply):
        assert reply["meta_info"]["finish_reason"]["type"] != "abort", reply["meta_info"]["finish_reason"]
        self.check(number, reply)

    @contextmanager
    def streamed(self, request, buffer=None):
        with closing(self.client.connect()) as connection:
            connection.connect()
            if buffer:
                connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
            connection.request("POST", "/generate", json.dumps(request | {"stream": True}))
            with closing(connection.getresponse()) as response:
                yield events(response)

    def whole(self, number, request):
        self.check_whole(number, self.client.ok("/generate", request))

    def stream(self, number, request):
        with self.streamed(request) as replies:
            *partial, last = replies
        for reply in partial:
            self.check(number, reply)
        self.check_whole(number, last)

    def slow(self, number, request):
        with self.streamed(request, buffer=16384) as replies:
            for count, last in enumerate(replies):  # noqa: B007
                time.sleep(self.draw.uniform(0.1, 0.5) if count % 40 == 0 else 0.005)
        self.check_whole(number, last)

    def batch(self, number, request):
        for reply in self.client.ok("/generate", request | {"text": [request["text"]] * 3}):
            self.check_whole(number, reply)

    def openai(self, number, request, chat=False):
        body = dict(request["sampling_params"])
        body["max_tokens"] = body.pop("max_new_tokens")
        body |= {"messages": [{"role": "user", "content": request["text"]}]} if chat else {"prompt": request["text"]}
        (choice,) = self.client.ok("/v1/chat/completions" if chat else "/v1/completions", body)["choices"]
        text = choice["message"]["content"] if chat else choice["text"]
        assert text == self.alone.reply(number, chat)["text"], f"request {number}"

    def chat(self, number, request):
        self.openai(number, request, self.alone.chats)

    def dropped(self, number, request):
        with self.streamed(request) as replies:
            seen = [reply for _, reply in zip(range(self.draw.randint(1, 10)), replies, strict=False)]
        self.check(number, seen[-1])

    def abandoned(self, number, request):
        with closing(self.client.send("/generate", request)):
            time.sleep(self.draw.uniform(0, 0.5))

    def aborted(self, number, request):
        rid = f"{self.draw.getrandbits(64):x}"
        connection = self.client.send("/generate", request | {"rid": rid})
        time.sleep(self.draw.uniform(0, 1))
        self.client.ok("/abort_request", {"rid": rid})
        status, reply = answer(connection)
        assert status == 200, reply
        self.check(number, reply)

    def check_large(self, request):
        assert digest(self.client.ok("/generate", request)) == self.alone.digest(request)

    def scoring(self, number, request):
        scored = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 100}
        self.check_large({"text": f"{number % 7} " * 300, "sampling_params": greedy(2), **scored})

    def raw(self, number, request):
        capture = {"return_indexer_topk": True, "return_routed_experts": True}
        self.check_large({"text": f"{number % 7} " * 350, "sampling_params": greedy(2), **capture})

    def silent(self, number, request):
        """More connections than the server keeps. The pause leaves no honest one among the oldest."""
        if not self.flooding.acquire(blocking=False):
            return
        with ExitStack() as stack:
            stack.callback(self.flooding.release)
            for pause in (3, 0):
                for _ in range(100):
                    stack.enter_context(closing(self.client.connect())).connect()
                time.sleep(pause)
            assert self.client.ok("/health") == ""

    def oversized(self, number, request):
        assert self.client.fetch("/generate", OVERSIZED[number % 2])[0] == 400

    def endless(self, number, request):
        """A capture with no limit, which is dropped as soon as a plain request has passed it."""
        body = {"text": "a", "sampling_params": greedy(None), "return_indexer_topk": True}
        with closing(self.client.send("/generate", body)):
            self.whole(number, request)


def crowd(client, alone):
    """Short prompts, which all start, with more to say than the pool holds. So some give way, whatever the timing."""
    texts, sampling = list("abcdef"), greedy(POOL["max_total_tokens"] // 4)
    replies = client.ok("/generate", {"text": texts, "sampling_params": sampling})
    assert list(map(digest, replies)) == [alone.digest({"text": text, "sampling_params": sampling}) for text in texts]


@contextmanager
def served(model):
    flags = [f"--{name}={value}" for name, value in (POOL | LIMITS).items()] + [f"--{name}" for name in CAPTURE]
    command = [sys.executable, "-m", "fulmen", "serve", model, "--port=0", "--log-level=warning", "--threads=2", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.pid, Client(process.stdout.readline().split()[-1], patience=300)
        finally:
            process.terminate()
    assert process.returncode == 0


def soak(model, seconds, clients, requests, least=1, watch=lambda process: None):
    """Each client makes at least `least` calls. `watch` is called every second. Returns counts of what happened."""
    alone, stop = Alone(model), threading.Event()
    with served(model) as (process, client), ThreadPoolExecutor(clients) as pool:
        deadline = time.monotonic() + seconds
        users = [pool.submit(User(client, alone, seed, requests).run, stop, deadline, least) for seed in range(clients)]
        try:
            crowd(client, alone)
            while time.monotonic() < deadline and not stop.wait(1):
                watch(process)
            done = sum((user.result() for user in users), Counter())
        finally:
            stop.set()
        client.wait_until_idle()
        client.wait_for(reply_bytes=0)
        client.ok("/flush_cache")
        state = client.state()
    assert (state["cached_pages"], state["capture_bytes"], state["free_slots"]) == (0, 0, state["total_slots"])
    assert state["preemptions"] > 0, "the pool was large enough after all"
    return done + Counter({name: state[name] for name in ("preemptions", "cached_tokens", "generated_tokens")})


def main():
    sys.path.append(str(Path(__file__).parents[2]))
    from bench.process import MIB, status_bytes

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GLM, help="a folder (default: the tiny GLM)")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=5000, help="how many different ones there are")
    arguments = parser.parse_args()
    resident, files = [], []

    def watch(process):
        resident.append(status_bytes("VmRSS", process) / MIB)
        files.append(len(list(Path(f"/proc/{process}/fd").iterdir())))

    done = soak(arguments.model, 60 * arguments.minutes, arguments.clients, arguments.requests, watch=watch)
    print(", ".join(f"{name} {count:,}" for name, count in done.items()))
    quarters = [statistics.median(resident[len(resident) * i // 4 : len(resident) * (i + 1) // 4]) for i in range(4)]
    print(f"resident MiB by quarter: {', '.join(f'{size:.1f}' for size in quarters)}; at most {max(files)} open files")
    rises_steadily = quarters[1] < quarters[2] < quarters[3] and quarters[3] - quarters[1] > ARENA_MIB
    if rises_steadily or quarters[3] > (1 + MOST_GROWTH) * quarters[1] or max(files) > 3 * arguments.clients + 32:
        sys.exit("the server keeps growing")
    print("Every reply was as when alone, and nothing leaked.")


if __name__ == "__main__":
    main()
