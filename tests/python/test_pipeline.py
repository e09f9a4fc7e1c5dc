"""Pipelines of real MPI ranks. tests/cpp/engine/pipeline_test.cpp has the scheduler's harder cases."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from deeper_models import all_families
from dense_models import save_dense_model
from indexer_files import write_indexer
from launching import FULMEN, cpu_seconds, each, is_running, mpirun, needs_mpi, rank_pids, served
from published import items
from serving import PATIENCE, answer, until
from support import GLM, V4, V32, copy_model, edit_tensors, greedy, load, repeatable
from test_cli import run
from test_docs import ROOT, blocks

import fulmen

CHECKS = Path(__file__).with_name("pipeline_checks.py")
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="it finds the ranks in /proc")


def generate(model=GLM, ranks=2):
    return ["generate", "--model", model, "--threads", "1", "--pipeline-parallel-size", str(ranks), "--prompt", "a"]


@needs_mpi
@pytest.mark.parametrize("ranks", [2, 3])
def test_every_family_is_bit_identical_and_allocated_as_planned(ranks, tmp_path):
    folders = all_families(tmp_path)
    out, _ = mpirun("-n", ranks, sys.executable, CHECKS, ranks, *folders)
    assert sorted(out.splitlines()) == sorted(
        f"{one.name} is fine on rank {n}" for one in folders for n in range(ranks)
    )


@needs_mpi
def test_generate_prints_one_reply_and_saves_the_same_trace(tmp_path):
    prompt = "Once upon a time " * 20
    command = ["generate", "--model", GLM, "--threads", "1", "--json", "--logprobs", "--max-new-tokens", "8"]
    command += ["--prompt-file", "-", "--chunked-prefill-size", "64"]
    expected, _ = run(*command, "--trace", tmp_path / "one", stdin=prompt.encode())
    out, err = mpirun("-n", 2, *FULMEN, *command, "--trace", tmp_path / "two", "--pp", 2, stdin=prompt)
    assert repeatable(json.loads(out)) == repeatable(json.loads(expected))
    assert (tmp_path / "two").read_bytes() == (tmp_path / "one").read_bytes()
    assert "rank 1 of 2: layers 3 to 4" in err


@needs_mpi
def test_a_trained_indexers_selection_is_shared_across_ranks(tmp_path):
    folder = save_dense_model(tmp_path / "model", "llama", num_hidden_layers=4)
    shutil.copy(GLM / "tokenizer.json", folder)
    command = ["generate", "--model", folder, "--indexer", write_indexer(folder, tmp_path / "indexer", "FDSF")]
    command += ["--threads", "1", "--json", "--logprobs", "--max-new-tokens", "8", "--prompt", "Once upon a time " * 5]
    out, _ = mpirun("-n", 2, *FULMEN, *command, "--pp", 2)
    assert repeatable(json.loads(out)) == repeatable(json.loads(run(*command)[0]))


@needs_mpi
@needs_proc
def test_a_server_answers_aborts_idles_and_drains():
    alone, prompts = load(V4), ["a" * 700, "bc", "def" * 30, "g"]
    with served(3, V4) as (job, client):
        endless = client.stream("a", greedy(10**6), rid="endless")
        next(endless)
        with ThreadPoolExecutor() as pool:
            replies = pool.map(lambda text: client.generate(text, greedy(8), return_logprob=True), prompts)
        expected = alone.generate(prompts, greedy(8), return_logprob=True)
        assert list(map(repeatable, replies)) == json.loads(json.dumps(list(map(repeatable, expected))))
        client.ok("/abort_request", {"rid": "endless"})
        assert list(endless)[-1]["meta_info"]["finish_reason"]["message"] == "Aborted"
        client.wait_until_idle()

        pids = rank_pids(job)
        time.sleep(0.3)
        before = list(map(cpu_seconds, pids))
        time.sleep(1)
        assert max(cpu_seconds(pid) - seconds for pid, seconds in zip(pids, before, strict=True)) < 0.15

        last = client.stream("a", greedy(100))
        next(last)
        os.kill(pids[0], signal.SIGTERM)
        assert list(last)[-1]["meta_info"]["finish_reason"] == {"type": "length", "length": 100}
        assert job.wait(PATIENCE) == 0


@needs_mpi
@needs_proc
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["the launcher notices", "only rank 0 does"])
def test_when_a_rank_dies_requests_fail_and_the_job_ends(how):
    with served(2, GLM) as (job, client):
        pids = rank_pids(job)
        whole = client.send("/generate", {"text": "a", "sampling_params": greedy(10**6)})
        stream = client.stream("b", greedy(10**6))
        next(stream)
        client.wait_for(running_requests=2)
        os.kill(pids[1], how)
        started = time.monotonic()
        reason = list(stream)[-1]["meta_info"]["finish_reason"]
        status, body = answer(whole)
        assert (status, reason["status_code"]) == (503, 503)
        assert all("rank 1" in text and "has died" in text for text in (reason["message"], body["message"]))
        assert job.wait(PATIENCE) != 0
        until(lambda: not any(map(is_running, pids)))
        assert time.monotonic() - started < 10


@needs_mpi
def test_ranks_with_other_weights_and_config_refuse_to_start(tmp_path):
    other = copy_model(GLM, tmp_path, rms_norm_eps=0.5)
    weights = bytearray((other / "model.safetensors").read_bytes())
    weights[-20000:] = bytes(20000)
    (other / "model.safetensors").write_bytes(weights)
    _, err = mpirun(*each([*FULMEN, *generate()], [*FULMEN, *generate(other)]), fails=True)
    assert err.count("the ranks disagree on the model") == 1
    assert all(text in err for text in ("config.json's rms_norm_eps is ", "but 0.5 for rank 1", "weights' checksum"))


@needs_mpi
@pytest.mark.parametrize(
    ("second", "message"),
    [
        ([*generate(), "-ac.indexer_kv_dtype=mxfp4"], "indexer_kv_dtype is fp8 for rank 0"),
        (generate(ranks=3), "pipeline_parallel_size is 3, but the job has 2 ranks"),
        (generate(V32 / "absent"), "absent' does not exist"),
    ],
    ids=["settings", "count", "model"],
)
def test_one_bad_rank_stops_all_and_says_how(second, message):
    _, err = mpirun(*each([*FULMEN, *generate()], [*FULMEN, *second]), fails=True)
    assert message in err


@needs_mpi
def test_a_tensor_that_only_the_last_rank_would_ignore_stops_all(tmp_path):
    name = "model.layers.4.self_attn.o_proj.bias"
    weights = copy_model(GLM, tmp_path) / "model.safetensors"
    edit_tensors(weights, lambda tensors: tensors.update({name: tensors["model.norm.weight"].clone()}))
    _, err = mpirun("-n", 2, *FULMEN, *generate(tmp_path), fails=True)
    assert f"{name} would be ignored" in err


def test_several_ranks_without_the_setting_are_refused():
    assert "add --pipeline-parallel-size 4" in run(*generate(ranks=1), code=1, OMPI_COMM_WORLD_SIZE="4")[1]


@needs_mpi
def test_without_a_launcher_it_names_one():
    assert "put `mpirun -n 2`" in run(*generate(), code=1)[1]


@pytest.mark.parametrize(("module", "message"), [(None, "built without MPI"), (b"", "MPI cannot be loaded")])
def test_without_mpi_the_extension_loads_and_says_what_is_missing(module, message, tmp_path):
    shutil.copy(fulmen._core.__file__, tmp_path)
    if module is not None:
        (tmp_path / "libfulmen_mpi.so").write_bytes(module)
    script = "import _core; _core.Ranks(2)"
    assert message in subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True).stderr.decode()
    assert b"libmpi" not in Path(fulmen._core.__file__).read_bytes()


def test_only_a_pipeline_plans_buffers_and_only_rank_0_keeps_captures():
    assert "pipeline buffers" not in items(fulmen.plan(GLM))
    plan = fulmen.plan(GLM, pp=2, enable_return_indexer_topk=True)
    first, last = items(plan, 0), items(plan, 1)
    assert ("captures" in first, "captures" in last) == (True, False)
    # Two messages, each of a step's residuals, shared selections and staged choices.
    assert last["pipeline buffers"] == 2 * (512 * 4 * (64 + 32) + last["capture staging"])


@needs_mpi
def test_the_manuals_example_runs_and_outlives_a_forked_child():
    (example,) = blocks(ROOT / "docs" / "engine.md", "py")
    first, rest = example.replace("size=4", "size=2").split("\n", 1)
    child = "if os.fork() == 0: sys.exit(0)\nassert os.wait()[1] == 0"
    code = f"import os, sys, fulmen\nmodel = {str(GLM)!r}\n{first}\n{child}\n{rest}\nprint('ended')"
    assert mpirun("-n", "2", sys.executable, "-W", "ignore", "-c", code)[0].count("ended") == 2
