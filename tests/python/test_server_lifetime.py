"""Limits, disconnects, faults and shutdown, against a running server."""

import asyncio
import json
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from serving import PATIENCE, answer, events, serving, until
from support import V32, greedy, load, random_ids, repeatable

from fulmen.server.wire import Writer
from fulmen.tokenizer import Tokenizer

ENDLESS = {"text": "a", "sampling_params": greedy(None)}
SHORT = {"text": "bc", "sampling_params": greedy(4)}


@pytest.fixture(scope="module")
def shared():
    config = {"max_body_bytes": 100_000, "keep_alive_interval": 0.02}
    with serving(V32, config=config, page_size=8, chunked_prefill_size=16) as client:
        yield client


@pytest.fixture
def client(shared):
    """Every test must give all pages back."""
    yield shared
    shared.wait_until_idle()


def reason(reply):
    return reply["meta_info"]["finish_reason"]


def test_a_prompt_that_can_never_fit_is_refused_during_a_step():
    with serving(V32, context_length=256, max_total_tokens=128) as client:
        with client.gate.shut():
            first = client.send("/generate", SHORT)
            client.gate.let_through()
            for length in (200, 300):
                status, reply = client.fetch("/generate", {"text": "a" * length})
                assert status == 400
                assert f"{length} tokens, but max_total_tokens is 128" in reply["message"]
        assert answer(first)[0] == 200
        assert len(client.generate("a" * 10, greedy(2))["output_ids"]) == 2


def test_a_request_at_the_context_limit_spares_the_others():
    prompts = [random_ids(count, count) for count in (120, 1, 5, 9)]
    config = {"allow_auto_truncate": True}
    with serving(V32, config=config, context_length=128, page_size=64) as client, ThreadPoolExecutor(4) as pool:
        with client.gate.shut():
            replies = [pool.submit(client.generate, None, greedy(12), input_ids=ids) for ids in prompts]
            client.wait_for(held_requests=4)
        replies = [reply.result() for reply in replies]
    assert reason(replies[0]) == {"type": "length", "length": 8}
    alone = load(V32, context_length=128)
    assert list(map(repeatable, replies)) == [repeatable(alone.generate(None, greedy(12), ids)) for ids in prompts]


def test_preempted_streams_are_the_same_as_lone_ones():
    prompts = [random_ids(20, seed) for seed in range(4)]
    request = {"sampling_params": greedy(60), "return_logprob": True, "return_indexer_topk": True}
    with serving(V32, page_size=8, max_total_tokens=128) as client:
        replies = list(client.stream(input_ids=prompts, **request))
        assert client.metrics()["fulmen:preemptions_total"].value > 0
    for index, prompt in enumerate(prompts):
        alone = load(V32).generate(input_ids=prompt, **request, stream=True)
        assert [repeatable(reply) for reply in replies if reply["index"] == index] == list(map(repeatable, alone))


def test_dropped_clients_leak_nothing_and_spare_a_bystander():
    request = {"sampling_params": greedy(300, temperature=1, seed=3), "return_logprob": True}
    with serving(V32, page_size=8, max_total_tokens=1024, chunked_prefill_size=16) as client:
        with client.gate.shut():
            bystander = client.send("/generate", {"text": "xyz", **request})
            client.gate.let_through(1)
            for wave, steps in enumerate((0, 2, 8, 16, 30)):  # from unseen, through queued and prefill, to decoding
                bodies = [
                    {"input_ids": random_ids(110, 10 * wave + i), "stream": i % 2 == 0, "rid": f"{wave} {i}"}
                    for i in range(10)
                ]
                dropped = [client.send("/generate", body | {"sampling_params": greedy(900)}) for body in bodies]
                client.wait_for(held_requests=11)
                client.gate.let_through(steps)
                for _ in range(2):
                    client.ok("/abort_request", {"rid": f"{wave} 0"})
                for connection in dropped:
                    connection.close()
                client.wait_for(held_requests=1)
                client.gate.let_through(1)
                state = client.state()
                assert state["running_requests"] + state["waiting_requests"] == 1
        assert repeatable(answer(bystander)[1]) == repeatable(load(V32).generate("xyz", **request))
        client.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_chunks_stay_cached_after_a_disconnect(client, stream):
    body = {"input_ids": random_ids(100, seed=stream), "sampling_params": greedy(1)}
    with client.gate.shut():
        with closing(client.send("/generate", body | {"stream": stream})):
            client.gate.let_through(2)
        client.wait_for(held_requests=0)
    client.wait_until_idle()
    assert client.ok("/generate", body)["meta_info"]["cached_tokens"] == 48  # the third chunk was under way


def test_an_abort_ends_the_named_requests_with_what_they_have(client):
    stream = client.stream(**ENDLESS, rid="ab")
    next(stream)
    batch = client.send("/generate", ENDLESS | {"text": ["a", "b"], "rid": "a"})
    client.wait_for(running_requests=3)
    status, reply = client.fetch("/generate", SHORT | {"rid": "ab"})
    assert (status, reply["param"]) == (400, "rid")
    assert client.fetch("/flush_cache")[0] == client.fetch("/abort_request", {})[0] == 400
    assert client.ok("/abort_request", {"rid": "unknown"}) == client.ok("/abort_request", {"rid": "a"}) == ""
    status, replies = answer(batch)
    aborted = {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
    assert (status, list(map(reason, replies))) == (200, [aborted] * 2)
    assert client.state()["running_requests"] == 1
    client.ok("/abort_request", {"abort_all": True})
    *_, last = stream
    assert reason(last) == aborted
    assert last["output_ids"][0] == client.generate("a", greedy(1), rid="ab")["output_ids"][0]


def test_streams_stay_alive_and_routes_answer_during_a_step(client):
    with client.gate.shut():
        running = client.send("/generate", SHORT | {"stream": True, "rid": "taken"})
        client.gate.let_through()
        unseen = client.send("/generate", SHORT | {"stream": True, "rid": "taken"})
        assert client.fetch("/generate", SHORT | {"stream": True, "logprob_start_len": 9})[0] == 400
        responses = running.getresponse(), unseen.getresponse()
        for response in responses:
            assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
        assert client.ok("/health") == ""
        assert client.metrics()["sglang:num_queue_reqs"].value == 1
        assert client.ok("/v1/models")["data"]
    with closing(running), closing(unseen):
        assert [len(reply["output_ids"]) for reply in events(responses[0])] == [1, 2, 3, 4]
        assert [event["error"]["param"] for event in events(responses[1])] == ["rid"]


def test_a_slow_reader_blocks_nobody_and_catches_up_in_few_events(client):
    # Were they all sent, its 600 events would come to about 100 MB.
    body = {"text": "a", "sampling_params": greedy(600), "return_logprob": True, "top_logprobs_num": 20}
    generated = client.state()["generated_tokens"]
    with closing(client.connect()) as slow:
        slow.connect()
        slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        slow.request("POST", "/generate", json.dumps(body | {"stream": True}))
        client.wait_for(generated_tokens=generated + 600)
        whole = client.ok("/generate", body)
        replies = list(events(slow.getresponse()))
    assert len(replies) < 400
    assert repeatable(replies[-1]) == repeatable(whole)


def test_a_burst_of_events_for_a_client_that_has_gone_logs_nothing(caplog):
    class Connection(asyncio.Protocol):
        lost = False

        def connection_lost(self, error):
            self.lost = True

    async def burst(ours, theirs):
        transport, connection = await asyncio.get_running_loop().connect_accepted_socket(Connection, ours)
        theirs.close()

        async def send(message):  # as uvicorn's
            if not connection.lost:
                transport.write(message["body"])

        writer = Writer(send, asyncio.Lock())
        for _ in range(20):
            await writer.write(b"event")
        return connection.lost

    assert asyncio.run(burst(*socket.socketpair()))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_client_that_stops_reading_is_dropped():
    body = ENDLESS | {"return_logprob": True, "top_logprobs_num": 200, "stream": True}
    with serving(V32, config={"client_timeout": 0.2}) as client, closing(client.send("/generate", body)):
        until(lambda: client.state()["generated_tokens"] > 0)
        client.wait_until_idle()


def test_tokenising_does_not_hold_up_other_requests(client, monkeypatch):
    entered, proceed, encode = threading.Event(), threading.Event(), Tokenizer.encode

    def slow_encode(self, text, **options):
        if text == "slow":
            entered.set()
            assert proceed.wait(2 * PATIENCE)
        return encode(self, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", slow_encode)
    slow = client.send("/generate", SHORT | {"text": "slow"})
    assert entered.wait(PATIENCE)
    client.ok("/generate", SHORT)
    proceed.set()
    assert answer(slow)[0] == 200


def test_a_failed_step_fails_its_requests_and_no_later_ones(client):
    expected = client.ok("/generate", SHORT)
    with client.gate.shut():
        whole = client.send("/generate", ENDLESS)
        client.gate.let_through()
        streams = [
            client.send("/generate", ENDLESS | {"stream": True}),
            client.send("/v1/completions", {"prompt": "a", "max_tokens": 50_000, "ignore_eos": True, "stream": True}),
        ]
        while client.state()["running_requests"] < 3:
            client.gate.let_through(1)
        client.gate.failure = MemoryError("no room")
    status, reply = answer(whole)
    assert (status, reply["type"]) == (500, "InternalServerError")
    assert "no room" in reply["message"]
    with closing(streams[0]), closing(streams[1]):
        native, compatible = (list(events(stream.getresponse()))[-1] for stream in streams)
    assert reason(native)["status_code"] == compatible["code"] == 500
    assert repeatable(client.ok("/generate", SHORT)) == repeatable(expected)


def test_a_reply_that_cannot_be_completed_fails_alone(client, monkeypatch):
    def release(*arguments):
        monkeypatch.undo()
        client.gate.release(*arguments)
        raise MemoryError

    bystander = client.stream(**ENDLESS)
    next(bystander)
    monkeypatch.setitem(vars(client.gate), "release", release)
    assert client.fetch("/generate", SHORT)[0] == 500
    client.ok("/abort_request", {"abort_all": True})
    assert reason(list(bystander)[-1])["message"] == "Aborted"


def test_a_large_body_is_refused_before_its_end(client):
    declared, chunked = client.connect(), client.connect()
    declared.request("POST", "/generate", headers={"Content-Length": str(10**12)})
    chunked.request("POST", "/generate", headers={"Transfer-Encoding": "chunked"})
    chunked.send(b"%x\r\n%b" % (10**6, b" " * 100_001))
    for connection in (declared, chunked, client.send("/generate", b" " * 20_000_000)):
        status, reply = answer(connection)
        assert status == 413
        assert "max_body_bytes, which is 100000" in reply["message"]


def test_a_stalled_or_dropped_upload_gives_its_place_back(caplog):
    with serving(V32, config={"client_timeout": 0.2}) as client:
        stalled, dropped = client.connect(), client.connect()
        for connection in (stalled, dropped):
            connection.request("POST", "/generate", b"{", {"Content-Length": "10"})
        dropped.close()
        assert answer(stalled)[0] == 408
        client.wait_until_idle()
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_a_full_queue_refuses_during_a_step():
    with serving(V32, config={"max_queued_requests": 3}) as client:
        with client.gate.shut():
            accepted = [client.send("/generate", SHORT | {"text": ["a", "b"]})]
            client.gate.let_through()
            assert client.fetch("/generate", SHORT | {"text": ["a", "b"]})[0] == 503
            accepted.append(client.send("/generate", SHORT))
            client.wait_for(held_requests=3)
            status, reply = client.fetch("/generate", SHORT)
            assert status == 503
            assert "max_queued_requests is 3" in reply["message"]
        assert [answer(connection)[0] for connection in accepted] == [200, 200]
        client.wait_until_idle()
        assert client.fetch("/generate", SHORT | {"text": ["a"] * 4})[0] == 400, "it could never fit"


def test_health_is_503_while_starting_or_stuck():
    loaded = threading.Event()
    with serving(V32, config={"watchdog_timeout": 0.05}, loaded=loaded) as client:
        assert client.fetch("/health")[0] == client.fetch("/generate", SHORT)[0] == 503
        loaded.set()
        until(lambda: client.fetch("/health")[0] == 200)
        with client.gate.shut():
            connection = client.send("/generate", SHORT)
            until(lambda: client.fetch("/health")[0] == 503)
        assert answer(connection)[0] == 200
        until(lambda: client.fetch("/health")[0] == 200)


def test_draining_finishes_running_requests_and_refuses_new_ones():
    with serving(V32) as client:
        with client.gate.shut():
            running = client.send("/generate", SHORT)
            client.gate.let_through()
            client.server.drain()
            assert client.fetch("/health")[0] == client.fetch("/generate", SHORT)[0] == 503
        assert reason(answer(running)[1]) == {"type": "length", "length": 4}
        until(lambda: not client.thread.is_alive())


def test_requests_that_outlast_the_drain_are_told():
    with serving(V32, config={"drain_timeout": 0.01}) as client:
        stream, whole = client.stream(**ENDLESS), client.send("/generate", ENDLESS)
        next(stream)
        client.wait_for(running_requests=2)
        client.server.drain()
        assert reason(list(stream)[-1])["status_code"] == answer(whole)[0] == 503


def test_the_api_key_guards_all_but_health():
    with serving(V32, api_key="s3cret") as client:
        assert client.ok("/health") == client.ok("/health_generate") == ""
        for path, body in (("/generate", SHORT), ("/metrics", None), ("/server_info", None), ("/flush_cache", None)):
            for header in ("", "Bearer", "Bearer s3cre", "Bearer s3crets", "Basic s3cret", "s3cret", "Bearer \xe9"):
                assert client.fetch(path, body, {"Authorization": header} if header else {})[0] == 401
            status, reply = client.fetch(path, body, {"Authorization": "Bearer s3cret"})
            assert status == 200
            assert "s3cret" not in json.dumps(reply)


def test_a_clients_text_cannot_forge_log_lines(client, caplog):
    forged = "x\r\nERROR forged %s \x1b[2J\ud800"
    with caplog.at_level(logging.INFO, "fulmen"):
        assert client.ok("/generate", SHORT | {"rid": forged})["meta_info"]["id"] == forged
        assert client.fetch("/generate", SHORT | {forged: 1})[0] == 400
        assert client.fetch("/v1/models/x%0Dforged%1B")[0] == 404
        client.wait_until_idle()
    lines = [message for message in caplog.messages if "forged" in message]
    assert len(lines) == 3
    assert all(line.isprintable() for line in lines)
