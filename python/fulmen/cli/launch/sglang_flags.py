"""The flags of SGLang 0.5.23 and 1.0.1, and common ones of earlier versions, by topic. flags.py has the notation."""

FLAGS = {
    "shared": """
        chunked-prefill-size= config= context-length= device= disable-cuda-graph? disable-radix-cache dtype=
        enable-return-indexer-topk enable-return-routed-experts help|-h json-model-override-args= kv-cache-dtype=
        max-running-requests= max-total-tokens= mem-fraction-static|mem-frac= model-path|model= page-size=
        pp-size|pipeline-parallel-size= revision=
    """,
    "harmless": """
        allow-auto-truncate allow-local-media-files allow-private-media-hosts allowed-local-media-paths*
        allowed-media-domains+ api-key= asr-max-buffer-seconds= asr-max-concurrent-sessions= batch-notify-size=
        bucket-e2e-request-latency+ bucket-inter-token-latency+ bucket-time-to-first-token+
        chat-template= default-chat-template-kwargs= reasoning-parser= tool-call-parser=
        decode-log-interval= detokenizer-worker-num= disable-fast-image-processor?
        disable-outlines-disk-cache? disable-tokenizer-batch-decode dist-init-addr|nccl-init-addr= dist-timeout=
        dynamic-batch-tokenizer-batch-size= dynamic-batch-tokenizer-batch-timeout= enable-broadcast-mm-inputs-process
        enable-cache-report enable-cudagraph-gc enable-dp-attention-local-control-broadcast
        enable-dynamic-batch-tokenizer enable-http-worker-reuseport enable-int8-mamba-checkpoint
        enable-layerwise-nvtx-marker enable-linear-replayssm enable-linear-replayssm-spec
        enable-mamba-cache-stochastic-rounding enable-metrics enable-metrics-for-all-schedulers enable-mfu-metrics
        enable-mm-global-cache enable-p2p-check enable-precise-embedding-interpolation enable-prefill-delayer
        enable-prefix-mm-cache enable-profile-cuda-graph enable-request-time-stats-logging enable-scattered-sconv
        enable-tf32-matmul enable-tokenizer-batch-encode enable-uniboost-gamma-ada ep-dispatch-algorithm=
        eplb-algorithm= eplb-min-rebalancing-utilization-threshold= eplb-rebalance-layers-per-chunk=
        eplb-rebalance-num-iterations= expert-balancedness-report-mode= file-storage-path= gc-freeze-on-idle-secs=
        gc-threshold+ gc-warning-threshold-secs= generation-tokens-buckets+ grammar-backend= host=
        image-processor-backend= inkling2-loop-num-passes= inkling2-loop-share-cache
        inkling2-tool-call-author-name-mode= int8-mamba-ckpt-size= linear-attn-backend= linear-attn-decode-backend=
        linear-attn-prefill-backend= linear-attn-verify-backend= linear-replayssm-cache-len= load-balance-method=
        load-snapshot-publish-interval= log-level-http= log-level= log-requests log-requests-format= log-requests-level=
        log-schedule-decisions mamba-backend= mamba-cache-philox-rounds= mamba-full-memory-ratio=
        mamba-max-states-per-path= mamba-radix-cache-strategy= mamba-ssm-dtype= mamba-track-interval=
        max-mamba-cache-size= max-queued-requests= media-url-max-file-size-mb= media-url-timeout= min-free-slots-delay=
        mlx-enable-sampling mm-global-cache-backend= mm-io-worker-num= mm-preprocess-cache-size-mb=
        mm-processor-worker-num= model-config-parser= model-impl= model-loader-extra-config= mooncake-ib-device=
        nccl-port= num-continuous-decode-steps= numa-node+ ple-offload-backend= ple-offload-dir= ple-offload-embedding
        port= prefill-decode-interval-min-bs= prefill-decode-interval= prefill-delayer-fill-ratio=
        prefill-delayer-forward-passes-buckets+ prefill-delayer-kv-high-watermark= prefill-delayer-max-delay-ms=
        prefill-delayer-max-delay-passes= prefill-delayer-mode= prefill-delayer-queue-min-ratio=
        prefill-delayer-stall-ticks= prefill-delayer-token-usage-low-watermark= prefill-delayer-ttft-ticks=
        prefill-delayer-wait-seconds-buckets+ prompt-tokens-buckets+ qsa-indexer-dtype= radix-cache-backend=
        radix-eviction-policy-config= radix-eviction-policy= retraction-policy= sampling-backend= sampling-defaults=
        schedule-conservativeness= schedule-policy= scheduler-recv-interval= served-model-name=
        shortest-prefill-aging-factor= show-time-cost? skip-server-warmup sleep-on-idle soft-watchdog-timeout=
        startup-weight-load-mode= tokenizer-backend= tokenizer-metrics-allowed-custom-labels+
        tokenizer-metrics-custom-labels-header= tokenizer-worker-num= trace-modules= trust-mm-content-hashes
        trust-remote-code uniboost-gamma= uocr-doc-page-window= uocr-doc-split uocr-max-page-tokens= use-ray
        uvicorn-access-log-exclude-prefixes* warmups= watchdog-timeout= weight-loader-disable-mmap
        weight-loader-drop-cache-after-load weight-loader-prefetch-checkpoints weight-loader-prefetch-num-threads=
        weight-version=
    """,
    "step": "max-prefill-tokens=",
    "requests": "max-running-requests-cap= prefill-max-requests=",
    "fp4_indexer": "enable-deepseek-v4-fp4-indexer enable-dsa-fp4-indexer enable-fp4-indexer indexer-kv-cache-dtype=",
    "per_request": "random-seed= stream-interval=1",
    "hub": "download-dir=",
    "gpu_choice": "base-gpu-id=0 gpu-id-step=1",
    "sampling": "preferred-sampling-params=",
    "graphs_off": "disable-decode-cuda-graph",
    "proxy": """
        admin-api-key= enable-http2 enable-ssl-refresh fastapi-root-path= http2-initial-connection-window-size=1048576
        http2-max-concurrent-streams=200 ssl-ca-certs= ssl-certfile= ssl-keyfile-password= ssl-keyfile=
    """,
    "tools": "tool-server=",
    "reasoning": "enable-strict-thinking? strip-thinking-cache",
    "json_layout": """
        constrained-json-disable-any-whitespace constrained-json-max-whitespace-cnt=
        constrained-json-whitespace-pattern=
    """,
    "tokenizer": """
        completion-template= hf-chat-template-name= skip-tokenizer-init
        tokenizer-mode=auto,hf,slow,deepseek_v32,deepseek_v4 tokenizer-path= trust-request-chat-template
    """,
    "speculation": """
        decoupled-spec-bind-endpoint= decoupled-spec-connect-endpoints= decoupled-spec-rank= decoupled-spec-role=null
        enable-multi-layer-eagle speculative-accept-threshold-acc=1.0 speculative-accept-threshold-single=1.0
        speculative-adaptive!true speculative-adaptive-config= speculative-algorithm|speculative-algo=none
        speculative-attention-mode=prefill speculative-dflash-block-size= speculative-dfly-block-size=
        speculative-domino-candidate-pool-size=2048 speculative-draft-attention-backend=
        speculative-draft-kv-cache-dtype= speculative-draft-load-format=
        speculative-draft-model-path|speculative-draft-model= speculative-draft-model-quantization=
        speculative-draft-model-revision= speculative-draft-sink-size= speculative-draft-window-size=
        speculative-dsa-topk-backend= speculative-dspark-align-verify-tokens-to-graph-tier
        speculative-dspark-block-size= speculative-dspark-confidence-sts-path= speculative-dspark-lm-head-dtype=
        speculative-dspark-sps-table-path= speculative-eagle-topk=1 speculative-enable-w4a4-mxfp4-megamoe!
        speculative-moe-a2a-backend= speculative-moe-runner-backend= speculative-ngram-capacity=10000000
        speculative-ngram-external-corpus-max-tokens=10000000 speculative-ngram-external-corpus-path=
        speculative-ngram-external-sam-budget=0 speculative-ngram-match-type=bfs speculative-ngram-max-bfs-breadth=10
        speculative-ngram-max-trie-depth=18 speculative-ngram-min-bfs-breadth=1 speculative-num-draft-tokens=
        speculative-num-steps= speculative-token-map= speculative-use-block-verification
        speculative-use-rejection-sampling uno-lora-path=
    """,
    "lora": """
        device-lora-eviction-policy=lru enable-lora enable-lora-overlap-loading experts-shared-outer-loras!
        lora-backend=csgmv lora-drain-wait-threshold=0.0 lora-eviction-policy=lru lora-paths* lora-strict-loading
        lora-target-modules* lora-use-virtual-experts max-device-loras=8 max-host-loras= max-loaded-loras=
        max-lora-chunk-size=16 max-lora-rank= max-loras-per-batch=8
    """,
    "disaggregation": """
        disaggregation-bootstrap-port=8998 disaggregation-decode-allocation-policy=early
        disaggregation-decode-enable-offload-kvcache disaggregation-decode-enable-radix-cache
        disaggregation-decode-extra-slots= disaggregation-decode-first-token-stream=
        disaggregation-decode-host-receive-threshold=1.0 disaggregation-decode-polling-interval=1
        disaggregation-decode-radix-cache-prompt-only disaggregation-decode-retraction-backup=
        disaggregation-enable-kv-checksum disaggregation-ib-device= disaggregation-max-top-logprobs-num=128
        disaggregation-mode=null disaggregation-transfer-backend=mooncake enable-adaptive-dispatch-to-encoder
        enable-pd-role-switch enable-pdmux encoder-bootstrap-port=8997 encoder-only encoder-register-urls+
        encoder-transfer-backend=auto encoder-urls+ language-only num-reserved-decode-tokens=512
        optimistic-prefill-attempts=0 pdmux-config-path= prefill-only-disable-kv-cache sm-group-num=8
    """,
    "tiers": """
        enable-flexkv enable-hierarchical-cache|enable-hicache enable-hisparse enable-linker-mla-dedup enable-lmcache
        enable-unified-cache-external-linker flexkv-config-file= hicache-host-memory-fraction=0.8
        hicache-host-memory-mode= hicache-io-backend=kernel hicache-mem-layout=page_first hicache-ratio= hicache-size=0
        hicache-storage-backend-extra-config= hicache-storage-backend= hicache-storage-head-partition=
        hicache-storage-key-scheme= hicache-storage-layer-partition= hicache-storage-prefetch-policy=timeout
        hicache-storage-prefetch-retry-max-attempts=8 hicache-storage-prefetch-retry-poll-interval=8
        hicache-write-policy=write_through hisparse-config|hierarchical-sparse-attention-extra-config=
        lmcache-config-file= unified-cache-external-linker-backend=mooncake unified-cache-external-linker-config=
    """,
    "offload": """
        cpu-offload-gb=0 enable-paged-experts kt-cpuinfer= kt-max-deferred-experts-per-token= kt-method=amxint4
        kt-num-gpu-experts= kt-threadpool-count=2 kt-weight-path= offload-group-size=-1 offload-mode=cpu
        offload-num-in-group=1 offload-prefetch-step=1 paged-experts-enable-disk paged-experts-host-memory-gb=
        paged-experts-num-resident=
    """,
    "quantization": """
        enable-fp32-lm-head modelopt-checkpoint-restore-path= modelopt-checkpoint-save-path= modelopt-export-path=
        modelopt-quant= quantization-param-path= quantization= quantize-and-serve rl-quant-profile=
    """,
    "loading": """
        checkpoint-engine-wait-weights-before-ready checkpoint-prepare-on-startup custom-weight-loader*
        decrypted-config-file= decrypted-draft-config-file= delete-ckpt-after-loading engine-info-bootstrap-port=6789
        load-format=auto,safetensors,fastsafetensors,instanttensor,runai_streamer model-checksum? modelexpress-config=
        remote-instance-weight-loader-backend=nccl remote-instance-weight-loader-seed-instance-ip=
        remote-instance-weight-loader-seed-instance-service-port=
        remote-instance-weight-loader-send-weights-group-ports=
        remote-instance-weight-loader-start-seed-via-transfer-engine weight-cache-mode=off weight-cache-socket=
        weight-cache-timeout=1800 weight-cache-transport=auto
    """,
    "replicas": "attn-dp-size|attention-data-parallel-size=1 dp-size|data-parallel-size|dp=1 enable-dp-attention?false",
    "cluster": "nnodes=1 node-rank=0",
    "parallel": """
        attn-cp-size|attention-context-parallel-size=1 cp-kv-layout=
        cp-strategy|nsa-prefill-cp-mode|dsa-prefill-cp-mode= dcp-comm-backend= dcp-replicate-q-proj!
        dcp-size|decode-context-parallel-size=1 dense-dwdp-size= dwdp-size=1 elastic-ep-backend=
        elastic-ep-initial-size= elastic-ep-join-mode= elastic-ep-join-rank-offset=0
        elastic-ep-retiree-lifecycle=self_exit elastic-ep-reuse-cuda-graph elastic-ep-scale-timeout=600
        enable-cp-decode-attn-tp enable-deepep-moe enable-dense-mlp-attn-tp enable-dp-lm-head
        enable-dsa-cache-layer-split enable-elastic-expert-backup enable-ep-moe enable-eplb enable-kv-cache-sharding
        enable-prefill-cp|enable-nsa-prefill-context-parallel|enable-dsa-prefill-context-parallel
        enable-shared-experts-attn-tp enable-waterfill ep-num-redundant-experts=0 ep-size|expert-parallel-size|ep=1
        init-expert-location=trivial kda-dwdp-size= lm-head-vp-size=1 max-ep-size= moe-dense-tp-size=1
        moe-dp-size|moe-data-parallel-size=1 shared-experts-dwdp-size= shared-experts-tp-size=
        tp-size|tensor-parallel-size|tp=1
    """,
    "reports": """
        crash-dump-folder= debug-tensor-dump-input-file= debug-tensor-dump-layers+ debug-tensor-dump-output-folder=
        enable-forward-pass-metrics enable-trace expert-distribution-recorder-buffer-size=
        expert-distribution-recorder-mode= export-metrics-to-file export-metrics-to-file-dir= extra-metric-labels=
        forward-pass-metrics-ipc-name= forward-pass-metrics-worker-id= kv-events-config= load-publish-endpoint=
        log-requests-target+ msprobe-dump-config= otlp-service-name= otlp-traces-endpoint= spec-trace-dir=
    """,
    "tuning": """
        attention-backend=auto bf16-gemm-backend=auto boundary-reduction=auto c128-page-size=16
        cuda-graph-backend-decode= cuda-graph-backend-prefill= cuda-graph-bs-decode|cuda-graph-bs+
        cuda-graph-bs-prefill+ cuda-graph-config= cuda-graph-max-bs-decode|cuda-graph-max-bs= cuda-graph-max-bs-prefill=
        cuda-graph-max-seq-len-prefill= cuda-graph-persistence-config= cuda-graph-persistence=
        cuda-graph-prefill-max-context|context-bucket= debug-cuda-graph decode-attention-backend= deepep-config=
        deepep-dispatcher-output-dtype=auto deepep-mode=auto deepep-v2-mode=direct
        disable-aiter-allreduce-fusion-in-decode disable-aiter-allreduce-fusion-in-prefill disable-attn-tp-gather
        disable-chunked-prefix-cache disable-cuda-graph-padding disable-custom-all-reduce disable-flashinfer-autotune
        disable-flashinfer-cutlass-moe-fp4-allgather disable-hybrid-swa-memory disable-multimodal
        disable-overlap-schedule disable-prefill-cuda-graph|disable-piecewise-cuda-graph disable-shared-experts-fusion
        dsa-decode-backend|nsa-decode-backend= dsa-paged-mqa-logits-backend=auto
        dsa-prefill-backend|nsa-prefill-backend= dsa-topk-backend= dsa-triton-union=0 dsv4-attn-backend=auto
        dsv4-prefill-backend=auto enable-aiter-allreduce-fusion|enable-rocm-allreduce-fusion enable-amd-monokernel
        enable-attn-tp-input-scattered enable-decoder-swa-bounded-replay! enable-deterministic-inference
        enable-dsa-fused-indexer! enable-dynamic-chunking enable-encoder-swa-bounded-replay
        enable-flashinfer-allreduce-fusion?false enable-flashmla-prefill-token-packing! enable-fused-moe-sum-all-reduce
        enable-fused-qk-norm-rope! enable-layernorm-sp enable-lean-attention enable-megamoe-for-layernorm-sp!
        enable-mixed-chunk enable-mscclpp enable-nccl-nvls enable-nvidia-megakernel enable-page-major-kv-layout
        enable-quant-communications enable-single-batch-overlap enable-symm-mem enable-torch-compile
        enable-torch-compile-debug-mode enable-torch-symm-mem enable-tp-lm-head-all-to-all! enable-two-batch-overlap
        enable-unified-memory enable-w4a4-mxfp4-megamoe enforce-disable-flashinfer-allreduce-fusion
        enforce-shared-experts-fusion flashinfer-a2a-dispatch-type= flashinfer-allreduce-fusion-backend=
        flashinfer-autotune-skip-ops+ flashinfer-mla-disable-ragged flashinfer-mxfp4-moe-precision=default
        fp4-gemm-backend=auto fp8-gemm-backend=auto fuseep-mode=2 hybrid-cache-checkpoints-level=2 language-model-only
        layernorm-sp-min-tokens=0 limit-mm-data-per-request= mm-attention-backend= mm-enable-dp-encoder!
        mm-feature-transport= mm-process-config= moe-a2a-backend= moe-ascend-ops-config= moe-runner-backend=auto
        monokernel-backend?false pp-async-batch-depth=0 pp-max-micro-batch-size= pre-warm-nccl
        prefill-attention-backend= prefill-kv-cache-dequant-dtype=auto swa-full-tokens-ratio= swa-prefix-tails=
        tbo-token-distribution-threshold=0.48 torch-compile-max-bs=32 triton-attention-num-kv-splits=8
        triton-attention-reduce-in-fp32?false triton-attention-split-tile-size=
    """,
    "unsupported": """
        disable-normalize-embedding dllm-algorithm-config= dllm-algorithm= dllm-fdfo!true
        enable-draft-weights-cpu-backup enable-flashindexer enable-hi-engram enable-memory-saver enable-mis
        enable-multimodal enable-return-aux-hidden-states enable-return-hidden-states enable-token-space-processor
        enable-weights-cpu-backup engram-config= forward-hooks= hi-engram-config= is-embedding kv-canary-real-data=none
        kv-canary-sweep-interval=0 kv-canary=none return-aux-hidden-state-layer-ids+ return-hidden-states-mode=
        rl-on-policy-target= sampling-mask-max-tokens=4096 training-free-loop=
    """,
    "interface": """
        abort-on-priority-when-disabled default-priority-value= disable-priority-preemption dry-run
        enable-custom-logit-processor enable-prefill-weight-versions enable-priority-scheduling enable-response-store
        enable-session-radix-cache enable-streaming-session enable-watermark gated-launch-port= grpc-mode grpc-port=
        grpc-response-timeout-secs=300 incremental-streaming-output model-type=auto,llm
        priority-scheduling-preemption-threshold=10 return-input-ids return-output-ids
        schedule-low-priority-values-first sidecar-args= sidecar= smg-grpc-mode
        smg-http-sidecar-port|grpc-http-sidecar-port= stream-response-default-include-usage watermark-algorithm=gumbel
        watermark-config=
    """,
}
