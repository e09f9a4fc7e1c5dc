"""What each topic of another engine's flags means for a plan and for our server."""

from __future__ import annotations

from typing import NamedTuple


class Topic(NamedTuple):
    affects_memory: bool
    instead: str | None
    """What `serve` advises as it refuses the flag. Without advice, the flag changes no reply and is accepted."""


TOPICS = {
    "harmless": Topic(False, None),
    "tuning": Topic(True, None),
    "shared": Topic(True, "see `fulmen serve --help` for the nearest setting"),
    "blocks": Topic(True, "use --max-total-tokens, with the blocks times the page size"),
    "chunking": Topic(True, "use --chunked-prefill-size -1"),
    "step": Topic(True, "use --chunked-prefill-size"),
    "requests": Topic(False, "use --max-running-requests"),
    "queue": Topic(False, "use --max-queued-requests"),
    "fp4_indexer": Topic(True, "use --attention-config.indexer_kv_dtype, such as mxfp4"),
    "graphs_off": Topic(True, "use --disable-cuda-graph"),
    "drain": Topic(False, "use --drain-timeout"),
    "keep_alive": Topic(False, "use --keep-alive-interval"),
    "gpu_choice": Topic(False, "use --device cuda:N"),
    "hub": Topic(False, "set HF_TOKEN or HF_HUB_CACHE in the environment"),
    "per_request": Topic(False, "give a seed or a stream_interval in each request"),
    "generation_config": Topic(False, "use --sampling-defaults openai to ignore the model's generation_config.json"),
    "sampling": Topic(False, "give sampling parameters in each request, or in the model's generation_config.json"),
    "tokenizer": Topic(
        False, "fulmen uses the model's own config and tokenizer; change them in its folder, or use --chat-template"
    ),
    "tools": Topic(False, "use --tool-call-parser alone; the client runs the tools, and marks those that are strict"),
    "reasoning": Topic(False, "use --reasoning-parser alone, and give reasoning_effort in each request"),
    "json_layout": Topic(False, "give llguidance's options in each schema, under the key x-guidance"),
    "cors": Topic(False, "use --allowed-origins alone"),
    "proxy": Topic(False, "fulmen serves plain HTTP on --host and --port, behind --api-key; put a proxy in front"),
    "reports": Topic(False, "use /metrics, and the log on standard error with --log-level"),
    "interface": Topic(False, "fulmen's server does not have this; leave it out"),
    "loading": Topic(False, "fulmen maps safetensors files; name a folder or a Hub model that has them"),
    "quantization": Topic(
        True, "fulmen takes the weights' formats from the checkpoint; leave it out, or give int4 or int8"
    ),
    "parallel": Topic(True, "fulmen divides a model only by layers; use --pipeline-parallel-size under mpirun"),
    "cluster": Topic(False, "let mpirun or srun start the ranks, with --pipeline-parallel-size"),
    "replicas": Topic(True, "start a server for each replica, behind a load balancer"),
    "disaggregation": Topic(True, "one fulmen server does both prefill and decode; leave this out"),
    "speculation": Topic(True, "a draft is one chain, set by its method, model and number of tokens; leave this out"),
    "offload": Topic(True, "use --experts-device cpu to keep the experts in the host's memory"),
    "tiers": Topic(True, "fulmen's caches have one tier; size it with --kv-cache-memory-bytes"),
    "lora": Topic(True, "fulmen loads no adapters; merge the adapter into the checkpoint"),
    "unsupported": Topic(True, "fulmen does not have this; leave it out"),
}
