"""Launch lines of vLLM and SGLang, like those in their recipes and issues, pasted into `plan` and `serve`."""

import json
import re
import shlex
from pathlib import Path

import pytest
from published import GIB, config_file, plan_of
from support import V32, greedy
from test_server_cli import served

from fulmen.cli import _parser, main
from fulmen.cli.hints import nearest_flag
from fulmen.cli.launch import ENGINES
from fulmen.cli.launch.flags import spellings
from fulmen.cli.launch.topics import TOPICS

# The engine, model and line; the settings that it amounts to; what a plan ignores; what it does not model; and what
# serve refuses.
LINES = [
    (
        "vllm",
        "V3.2",
        "M --tensor-parallel-size 8 --gpu-memory-utilization 0.9 --max-model-len 32k --port 8100 "
        "--served-model-name v32 chat --trust-remote-code --enable-expert-parallel --tokenizer-mode deepseek_v32",
        {"tp": 8, "memory_fraction": 0.9, "context_length": 32_000, "enable_expert_parallel": True},
        "--port --served-model-name --trust-remote-code --tokenizer-mode",
        "",
        "--tensor-parallel-size --enable-expert-parallel",
    ),
    (
        "vllm",
        "V4-Flash",
        "M --kv-cache-dtype fp8 --block-size 256 -ep -dp 8 --attention_config.indexer_kv_dtype=mxfp4 "
        """--compilation-config '{"cudagraph_mode": "FULL_AND_PIECEWISE", "custom_ops": ["all"]}' """
        "--tool-call-parser deepseek_v4 --enable-auto-tool-choice --reasoning-parser deepseek_v4",
        {"kv": "fp8", "keys": "mxfp4", "page_size": 256, "dp": 8, "enable_expert_parallel": True},
        "--enable-auto-tool-choice",
        "--compilation-config.cudagraph_mode --compilation-config.custom_ops",
        "--enable-expert-parallel --data-parallel-size",
    ),
    (
        "vllm",
        "V4-Flash",
        """M --default-chat-template-kwargs '{"thinking": true}' --kv-cache-dtype fp8 --load-format instanttensor """
        """--speculative-config '{"method": "mtp", "num_speculative_tokens": 2}' --enable-prefix-caching """
        "--max-cudagraph-capture-size 8 -tp 2 -pp 1 --max_num_batched_tokens=8K",
        {"kv": "fp8", "mtp": True, "tp": 2, "chunked_prefill_size": 8192},
        "--load-format",
        "--speculative-config.num_speculative_tokens --max-cudagraph-capture-size",
        "--tensor-parallel-size",
    ),
    (
        "vllm",
        "GLM-5.2",
        "M --kv-cache-dtype fp8_e4m3 -tp 16 --speculative-config.method mtp -sc.num_speculative_tokens 5 "
        "--tool-call-parser glm47 --enable-auto-tool-choice --reasoning-parser glm45 "
        "--chat-template-content-format=string",
        {"kv": "fp8", "mtp": True, "tp": 16},
        "--enable-auto-tool-choice --chat-template-content-format",
        "--speculative-config.num_speculative_tokens",
        "--tensor-parallel-size",
    ),
    (
        "sglang",
        "V3.2",
        "--model M --tp 8 --ep 8 --dp 8 --enable-dp-attention --trust-remote-code --host 0.0.0.0",
        {"tp": 8, "ep": 8, "dp": 8, "enable_dp_attention": True},
        "--trust-remote-code --host",
        "",
        "--tp --ep --dp --enable-dp-attention",
    ),
    (
        "sglang",
        "GLM-5",
        "--model-path M --tp-size 16 --nnodes 2 --node-rank 0 --dist-init-addr node0:5000 --mem-frac 0.85 "
        "--speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1 --context-length 128k",
        {"tp": 16, "memory_fraction": 0.85, "mtp": True, "context_length": 128_000},
        "--nnodes --node-rank --dist-init-addr --speculative-eagle-topk",
        "--speculative-num-steps",
        "--tp-size --nnodes",
    ),
    (
        "sglang",
        "V3.2",
        "M --tp 8 --enable-nsa-prefill-context-parallel --attn-cp-size 8 --chunked-prefill-size 16384 "
        "--max-running-requests 32 --device cuda --dtype bfloat16 --log-requests",
        {"tp": 8, "chunked_prefill_size": 16384, "max_running_requests": 32},
        "--log-requests",
        "--enable-nsa-prefill-context-parallel --attn-cp-size",
        "--tp --enable-nsa-prefill-context-parallel --attn-cp-size",
    ),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def words_of(line, name="V3.2"):
    return [config_file(name) if word == "M" else word for word in shlex.split(line)]


@pytest.fixture
def planned(capsys):
    def planned(line, engine="vllm", name="V3.2"):
        assert main(["plan", *words_of(line, name), f"--engine={engine}", "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return planned


@pytest.fixture
def error_of(capsys):
    def error_of(line, status=2):
        try:
            assert main(words_of(line)) == status
        except SystemExit as stop:
            assert stop.code == status
        return capsys.readouterr().err

    return error_of


def listed(plan, start):
    return sorted(flag for note in plan["notes"] if note.startswith(start) for flag in re.findall(r"--[\w.-]+", note))


def figures(plan):
    return {key: value for key, value in plan.items() if key not in ("notes", "capacity_is_exact")}


@pytest.mark.parametrize(
    ("engine", "name", "line", "settings", "ignored", "inexact", "refused"), LINES, ids=range(len(LINES))
)
def test_a_line_is_planned_and_its_refusals_come_at_once(
    engine, name, line, settings, ignored, inexact, refused, planned, error_of
):
    plan = planned(f"{line} --gpu-memory 141GiB", engine, name)
    assert figures(plan) == figures(plan_of(name, engine=engine, gpu_memory="141GiB", **settings))
    assert plan["max_total_tokens"] > 0
    assert listed(plan, "ignored") == sorted(ignored.split())
    assert listed(plan, "the plan is inexact") == sorted(inexact.split())
    lines = [row.strip().split(": ", 1) for row in error_of(f"serve {line}").splitlines() if row.startswith("  ")]
    assert sorted(flag for flags, _ in lines for flag in flags.split(", ")) == sorted(refused.split())


def test_only_a_flag_that_asks_for_something_makes_a_plan_inexact(planned):
    line = "M --kv-cache-memory-bytes 10g"
    exact = planned(line)
    assert exact == plan_of("V3.2", engine="vllm", kv_cache_memory_bytes=10**10)
    for flags in ("-dcp 1", "--no-enable-lora", "--enable-lora=false", "--enable-chunked-prefill", "-O2", "--seed 1"):
        assert planned(f"{line} {flags}")["capacity_is_exact"] == exact["capacity_is_exact"]
        assert listed(planned(f"{line} {flags}"), "the plan is inexact") == []
    for flags in ("-dcp=2", "--enable-lora", "-O3", "-O 1", "-q awq", "-cc.custom_ops+ all", "-cc.pass_config.a=1"):
        assert planned(f"{line} {flags}")["capacity_is_exact"] is False
        assert len(listed(planned(f"{line} {flags}"), "the plan is inexact")) == 1


@pytest.mark.parametrize(
    ("engine", "flags", "key", "value"),
    [
        ("vllm", "--max-model-len 32K", "context_length", 32_768),
        ("vllm", "--max-model-len 25.6k", "context_length", 25_600),
        ("vllm", "--max-model-len -1", "context_length", 163_840),
        ("vllm", "--request-length 32k", "request_length", 32_768),
        ("vllm", "--context-length 32k", "context_length", 32_768),
        ("vllm", "--max-model-len 20k --no-enable-chunked-prefill", "step_rows", 20_000),
        ("vllm", "--disable-chunked-prefill --max-num-batched-tokens 4k", "step_rows", 4000),
        ("vllm", "--kv-cache-dtype fp8_e5m2 --dtype half", "kv_cache_dtype", "fp8_ds_mla"),
        ("vllm", "--hf-overrides.max_position_embeddings 4096", "context_length", 4096),
        ("vllm", """-ac '{"indexer_kv_dtype": "bf16", "flash_attn_version": 3}'""", "indexer_kv_dtype", "bf16"),
        ("sglang", "--context-len 32Ki", "context_length", 32_768),
        ("sglang", "--max-total-tokens 1M", "max_total_tokens", 10**6),
        ("fulmen", "--max-model-len 32k", "context_length", 32_768),
    ],
)
def test_values_mean_what_they_mean_to_the_engine(engine, flags, key, value, planned):
    assert planned(f"M {flags}", engine)[key] == value


def test_an_automatic_context_is_the_longest_that_fits(planned):
    plan = planned("M --max-model-len -1 --kv-cache-memory-bytes 4G")
    assert plan["fits"]
    assert plan["context_length"] == pytest.approx(4 * GIB / plan["bytes_per_token"], abs=128)
    assert f"{plan['context_length']:,} tokens" in plan["notes"][-1]


@pytest.mark.parametrize(
    ("engine", "flags", "layers"),
    [
        ("vllm", "--spec-method deepseek_mtp", 1),
        ("vllm", "-sc.num_speculative_tokens=1", 1),
        ("vllm", "-sc.method=mtp --no-mtp", 0),
        ("vllm", """-sc '{"method": "ngram", "num_speculative_tokens": 4}'""", 0),
        ("vllm", """-sc '{"model": "other/draft", "num_speculative_tokens": 4}'""", 0),
        ("sglang", "--speculative-algo NEXTN", 1),
        ("sglang", "--speculative-algorithm EAGLE --speculative-draft-model-path M", 1),
        ("sglang", "--speculative-algorithm EAGLE3 --speculative-draft-model-path other/draft", 0),
    ],
)
def test_speculation_counts_only_the_models_own_draft_layers(engine, flags, layers, planned):
    assert planned(f"M {flags}", engine)["stages"][0]["mtp_layers"] == layers


def test_an_engines_file_is_read_and_the_line_overrides_it(capsys):
    Path("vllm.yaml").write_text(
        "engine: vllm\ntensor_parallel_size: 8\nmax-model-len: 32k\nport: 8000\nenable-lora: true\n"
        "enable-chunked-prefill: false\ndisable-prefix-caching: true\nspeculative-config: {method: mtp}\n"
        "attention-config: {flash_attn_version: 3}\ncudagraph-capture-sizes: [1, 2]\n"
    )
    assert main(words_of("plan M --config vllm.yaml --no-enable-lora --json")) == 0
    plan = json.loads(capsys.readouterr().out)
    settings = {"context_length": 32_000, "chunked_prefill_size": -1, "disable_radix_cache": True}
    assert figures(plan) == figures(plan_of("V3.2", engine="vllm", tp=8, mtp=True, **settings))
    assert listed(plan, "ignored") == ["--no-enable-lora", "--port"]
    assert listed(plan, "the plan is inexact") == ["--attention-config.flash_attn_version", "--cudagraph-capture-sizes"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan M --engine vllm --trust-remote-cod3", "did you mean --trust-remote-code?"),
        ("plan M --engine vllm --tensor-paralel-size 8", "did you mean --tensor-parallel-size?"),
        ("plan M --engine vllm -sc.metod mtp", "did you mean --speculative-config.method?"),
        ("""plan M --engine vllm -sc '{"metod": "mtp"}'""", "did you mean --speculative-config.method?"),
        ("plan M --engine vllm --port.number 1", "unknown flag --port.number"),
        ("plan M --engine vllm -tq 8", "unknown flag -tq"),
        ("plan M --engine vllm --enable-eplb --enable-e", "unknown flag --enable-e"),
        ("plan M --engine vllm --speculative-num-steps 3", "it needs --engine sglang"),
        ("plan M --trust-remote-code", "it needs --engine vllm or sglang"),
        ("plan M --engine sglang --nnodes", "expected one argument"),
        ("serve M --tool-call-praser a", "did you mean --tool-call-parser?"),
        ("serve M --disable-prefix-cache", "did you mean --disable-prefix-caching?"),
        ("serve M --min-model-len 8", "unknown flag --min-model-len; see"),
        ("serve M --disable-metrics", "unknown flag --disable-metrics"),
        ("serve M --enable-turbo", "unknown flag --enable-turbo; see"),
        ("generate --model M --prompt a --trust-remote-code", "unknown flag --trust-remote-code; see"),
    ],
)
def test_a_mistake_is_still_an_error(line, message, error_of):
    assert message in error_of(line)


def test_an_object_that_is_not_json_is_an_error(error_of):
    assert "must be a JSON object" in error_of("plan M --engine vllm -sc {method:mtp}", 1)


@pytest.mark.parametrize("typed", ["--enable-lora", "--tokenizer-mode", "--max-loras", "--load-format", "--nnodes"])
def test_no_hint_is_unrelated(typed):
    for command in ("generate", "plan", "serve"):
        assert nearest_flag(typed, _parser([command]).commands[command].flags) is None


def test_advice_names_only_flags_that_serve_has():
    flags = _parser(["serve"]).commands["serve"].flags
    advised = {flag for topic in TOPICS.values() for flag in re.findall(r"--[\w.-]+", topic.instead or "")}
    assert advised - flags.keys() == set()
    assert {flag.topic for engine in ENGINES for flag in spellings(engine).values()} == TOPICS.keys()


def test_a_refusal_gives_advice_and_no_secret(error_of):
    error = error_of("serve M --hf-token s3cret --cpu-offload-gb 9 --ssl-keyfile k --load-format dummy")
    assert "--cpu-offload-gb: use --experts-device cpu" in error
    assert "s3cret" not in error
    assert len(error.splitlines()) == 5


def test_serve_runs_a_harmless_line_and_says_once_what_it_ignored():
    line = (
        "--trust-remote-code --enable-prefix-caching --tp 1 -dp 1 --tokenizer-mode deepseek_v32 -cc.mode 3 "
        "--max-model-len -1 --disable-log-requests --api-key one"
    )
    with served(V32, *line.split()) as (process, client):
        assert client.fetch("/generate", {"text": "a", "sampling_params": greedy(2)})[0] == 401
        assert client.fetch("/v1/models", None, {"Authorization": "Bearer one"})[0] == 200
        process.terminate()
        (said,) = [row for row in process.stderr.read().decode().splitlines() if "ignoring" in row]
    assert said.endswith(
        "--trust-remote-code, --tp, --data-parallel-size, --tokenizer-mode, --compilation-config.mode, "
        "--disable-log-requests"
    )


@pytest.mark.parametrize(
    ("line", "keys"), [("M --api-key a b --served-model-name x y", "ab"), ("--api-key a --served-model-name x M", "a")]
)
def test_serve_takes_several_keys_and_names_after_the_model(line, keys):
    words = ["serve", *line.split()]
    arguments = _parser(words).parse_command(words)
    assert (arguments.model_word, arguments.api_key, arguments.served_model_name) == ("M", tuple(keys), "x")
