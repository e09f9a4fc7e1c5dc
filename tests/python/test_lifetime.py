"""Pages, interruptions, threads and forks."""

import multiprocessing
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from support import V32, all_pages_free, greedy, load, random_ids, refused, repeatable

from fulmen.locks import FairLock


@pytest.fixture
def engine():
    return load(V32, threads=2, page_size=8, max_total_tokens=128, chunked_prefill_size=16)


@contextmanager
def signalled_inside_a_pass(engine, action):
    """Has a signal handler call `action` once, while the C++ engine is in the middle of a step."""
    called = []

    def handler(_signal, frame):
        if frame.f_code.co_name == "_run" and not called and not all_pages_free(engine):
            called.append(True)
            action()

    previous = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.01, 0.01)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert called


@pytest.fixture
def slow_engine(monkeypatch):
    monkeypatch.setenv("FULMEN_ISA", "reference")
    return load(V32, chunked_prefill_size=-1)


def test_a_stream_that_is_closed_or_dropped_frees_its_pages(engine):
    closed, dropped = (engine.generate(["abc", "de"], greedy(20), stream=True) for _ in range(2))
    next(closed), next(dropped)
    assert not all_pages_free(engine)
    closed.close()
    del dropped
    assert all_pages_free(engine)


def test_a_paused_stream_that_holds_the_pool_blocks_nobody(engine):
    stream = engine.generate("abc", greedy(120), stream=True)
    next(stream)
    assert len(engine.generate("a" * 50, greedy(3))["output_ids"]) == 3
    assert repeatable(list(stream)[-1]) == repeatable(engine.generate("abc", greedy(120)))


def test_an_exception_in_a_callback_frees_the_pages(engine):
    with pytest.raises(ZeroDivisionError):
        engine.generate(["a" * 100, "b" * 100], greedy(2), on_prefill=lambda done, total: 1 / 0)
    assert all_pages_free(engine)


def test_a_refused_batch_leaves_nothing_queued(engine):
    with refused("200 tokens"):
        engine.generate(["a", "b" * 200], greedy(50))
    engine.generate("c", greedy(1))
    assert all_pages_free(engine)


def test_an_interrupted_pass_frees_its_pages_and_spares_a_stream(slow_engine):
    def interrupt():
        raise InterruptedError

    stream = slow_engine.generate("abc", greedy(6), stream=True)
    next(stream)
    with signalled_inside_a_pass(slow_engine, interrupt), pytest.raises(InterruptedError):
        slow_engine.generate("a" * 5000, greedy(1))
    assert repeatable(list(stream)[-1]) == repeatable(slow_engine.generate("abc", greedy(6)))
    assert all_pages_free(slow_engine)


def test_a_stream_may_end_in_the_middle_of_another_requests_pass(slow_engine):
    # The garbage collector does the same to a stream that is left in a reference cycle.
    stream = slow_engine.generate("abc", greedy(50), stream=True)
    next(stream)

    def close():
        free_pages = slow_engine.stats.free_pages
        stream.close()
        assert slow_engine.stats.free_pages == free_pages, "the pass still uses them"

    with signalled_inside_a_pass(slow_engine, close):
        reply = slow_engine.generate("a" * 600, greedy(2))
    assert reply["meta_info"]["finish_reason"] == {"type": "length", "length": 2}
    assert all_pages_free(slow_engine)


def test_a_signal_handler_cannot_start_a_pass_inside_another(slow_engine):
    with signalled_inside_a_pass(slow_engine, lambda: slow_engine.generate("b")), refused("middle of a step"):
        slow_engine.generate("a" * 5000, greedy(1))
    assert len(slow_engine.generate("c", greedy(1))["output_ids"]) == 1
    assert all_pages_free(slow_engine)


def test_threads_may_share_an_engine(engine):
    def run(seed):
        params = greedy(15, temperature=1, seed=seed, stop=list("aeiou"))
        result = engine.generate(None, params, random_ids(5 + 4 * seed, seed), True, True, stream=seed % 2 == 1)
        return repeatable(list(result)[-1] if seed % 2 else result)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run, range(18))) == list(map(run, range(18)))
    assert all_pages_free(engine)


def test_a_waiting_thread_goes_before_the_one_that_just_had_its_turn():
    lock, order = FairLock(), []

    def take(name):
        with lock:
            order.append(name)

    waiter = threading.Thread(target=take, args=["waiter"])
    with lock:
        waiter.start()
        while lock._door.acquire(blocking=False):  # until the waiter stands there
            lock._door.release()
            time.sleep(0.001)
        take("nested")
    take("again")
    waiter.join()
    assert order == ["nested", "waiter", "again"]


def test_python_can_exit_while_a_daemon_thread_computes():
    script = """if True:
        import sys, threading, time, fulmen

        class SlowToGo:  # keeps the interpreter exiting until the thread wants the GIL
            def __del__(self, sleep=time.sleep):
                sleep(0.3)

        sys.slow, running = SlowToGo(), threading.Event()
        generate = fulmen.Engine(sys.argv[1], threads=2).generate
        request = {"prompt": "a" * 100_000, "on_prefill": lambda done, total: running.set()}
        threading.Thread(target=generate, kwargs=request, daemon=True).start()
        running.wait()
    """
    subprocess.run([sys.executable, "-c", script, V32], check=True, timeout=120)


def test_python_can_exit_while_a_daemon_thread_decodes_a_config():
    script = """if True:
        import sys, threading, time, fulmen.textfile

        class SlowToGo:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)

        def decode_text(data, source, sleep=time.sleep):
            running.set()
            while True:
                sleep(0.01)

        sys.slow, running, fulmen.textfile.decode_text = SlowToGo(), threading.Event(), decode_text
        threading.Thread(target=fulmen.Engine, args=sys.argv[1:], daemon=True).start()
        running.wait()
    """
    subprocess.run([sys.executable, "-c", script, V32], check=True, timeout=120)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_use_its_parents_engine(engine):
    def logits():
        return engine.forward(random_ids(100)).logits.tobytes()

    def check():
        assert logits() == expected

    expected = logits()
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0
    check()


def test_results_outlive_their_engine():
    result = load(V32).forward([1, 2, 3])
    assert result.logits.tobytes() == load(V32).forward([1, 2, 3]).logits.tobytes()


def test_a_bad_streamed_request_fails_at_the_call(engine):
    with refused("top_p is 2"):
        engine.generate(["abc", "de"], [greedy(4), {"top_p": 2}], stream=True)
    assert all_pages_free(engine)


def test_a_huge_prompt_is_refused_from_its_beginning(engine):
    with refused("10,000,000 characters", "first 65,536", "allow 128"):
        engine.generate("a" * 10_000_000)
