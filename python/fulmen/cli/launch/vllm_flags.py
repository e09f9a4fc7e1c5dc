"""The flags of vLLM 0.32 and 0.36, and common ones of earlier versions, by topic. flags.py has the notation."""

FLAGS = {
    "shared": """
        block-size= config= dtype= enable-prefix-caching enable-return-routed-experts enforce-eager
        gpu-memory-utilization|device-memory-utilization= help|-h hf-overrides= kv-cache-dtype=
        kv-cache-memory-bytes|kv-cache-memory= max-model-len= max-num-batched-tokens= max-num-seqs= model=
        pipeline-parallel-size|-pp= revision=
    """,
    "harmless": """
        aggregate-engine-logging all2all-timeout-seconds= allow-deprecated-quantization allowed-local-media-path=
        allowed-media-domains+ allowed-origins= anthropic-disabled-thinking-effort= api-key+ api-server-count|-asc=
        cache-aware-admission-threshold= cache-aware-admission-window= chat-template-content-format= code-revision=
        cohere-format= cohere-is-reasoning-model config-format= cpu-distributed-timeout-seconds= cudagraph-metrics
        custom-histogram-buckets= disable-access-log-for-endpoints= disable-chunked-mm-input disable-fastapi-docs
        disable-frontend-multiprocessing disable-log-stats disable-nccl-for-dp-synchronization
        disable-uvicorn-access-log distributed-executor-backend= distributed-timeout-seconds= dp-sync-interval=
        enable-ep-weight-filter enable-flash-late-interaction enable-layerwise-nvtx-tracing enable-log-deltas
        enable-log-outputs enable-log-requests enable-logging-iteration-details enable-mamba-cache-stochastic-rounding
        enable-mamba-shared-prefix-checkpoint enable-mfu-metrics enable-offline-docs enable-per-request-metrics
        enable-prefill-hold enable-prompt-tokens-details enable-server-load-tracking enable-shm-tensor-arena
        endpoint-plugin-stop-timeout= exclude-tools-when-tool-choice-none expert-placement-strategy=
        chat-template= default-chat-template-kwargs= enable-auto-tool-choice reasoning-parser= tool-call-parser=
        fail-on-environ-validation fingerprint-mode= fingerprint-value= gdn-prefill-backend= guided-decoding-backend=
        h11-max-header-count= h11-max-incomplete-event-size= headless-client-handshake-address= host= ignore-patterns+
        interleave-mm-strings jit-monitor-mode= jit-monitor-verbose kda-decode-backend= kda-prefill-backend=
        kv-cache-metrics kv-cache-metrics-sample= log-error-stack log-level= long-prefill-token-threshold-adaptive
        long-prefill-token-threshold= mamba-backend= mamba-block-size= mamba-cache-dtype= mamba-cache-mode=
        mamba-cache-philox-rounds= mamba-prefill-backend= mamba-ssm-cache-dtype= mamba-ssu-algorithm= master-addr=
        master-port= max-log-len= max-logprobs= max-parallel-loading-workers= max-tokenize-tokens= media-io-kwargs=
        mm-device-do-normalize mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-every-wrap
        mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-path= mm-hasher-algorithm= mm-processor-cache-gb=
        mm-processor-cache-type= mm-shm-cache-buffer-name= mm-shm-cache-max-object-size-mb= mm-tensor-ipc=
        mm-tensor-refs-config= model-impl= model-loader-extra-config= numa-bind numa-bind-cpus+ numa-bind-nodes+
        per-request-spec-decode-metrics= port= prefill-hold-max-wait= prefill-hold-ttft-weight=
        prefill-schedule-interval= prefix-cache-retention-interval= prefix-caching-hash-algo= prefix-match-unit=
        pt-load-map-location= ray-workers-use-nsight release-weight-page-cache renderer-num-workers=
        replayssm-buffer-len= safetensors-load-strategy= safetensors-prefetch-block-size=
        safetensors-prefetch-num-threads= scheduler-reserve-full-isl served-model-name+ show-hidden-metrics-for-version=
        shuffle-safetensors-files structured-outputs-config= swap-space= trust-remote-code trust-request-mm-kwargs
        use-fp64-gumbel use-replayssm use-tqdm-on-load uvicorn-log-level= video-pruning-method= video-pruning-rate=
        watchdog-config= watermark=
    """,
    "blocks": "num-gpu-blocks-override=",
    "chunking": "enable-chunked-prefill!true",
    "step": "max-num-scheduled-tokens=",
    "requests": "max-num-active-seqs=",
    "queue": "max-num-queued-reqs= max-num-queued-tokens=",
    "drain": "shutdown-timeout=",
    "keep_alive": "sse-keep-alive-interval=",
    "per_request": "seed= stream-interval=1",
    "hub": "download-dir= hf-token?",
    "gpu_choice": "device-ids=",
    "generation_config": "generation-config=auto",
    "sampling": "logprobs-mode=raw_logprobs masked-token-ids+ override-generation-config=",
    "cors": "allow-credentials allowed-headers= allowed-methods=",
    "proxy": """
        enable-request-id-headers enable-ssl-refresh root-path= ssl-ca-certs= ssl-cert-reqs=0 ssl-certfile= ssl-ciphers=
        ssl-keyfile= uds=
    """,
    "tools": "tool-parser-plugin= tool-server= tool-strict-level=",
    "reasoning": "reasoning-config= reasoning-effort-map= reasoning-parser-plugin=",
    "tokenizer": """
        hf-config-path= response-role=assistant skip-tokenizer-init
        tokenizer-mode=auto,hf,slow,deepseek_v32,deepseek_v4 tokenizer-revision= tokenizer= tokens-only
        trust-request-chat-template
    """,
    "speculation": "spec-method= spec-model= spec-tokens= speculative-config|-sc=",
    "lora": """
        default-mm-loras= enable-lora enable-lora-embedding-modules enable-mixed-moe-lora-format enable-moe-shared-loras
        enable-tower-connector-lora fully-sharded-loras lora-dtype=auto lora-modules+ lora-split-k-reduction=atomic
        lora-target-modules+ max-cpu-loras= max-expert-lora-rank= max-lora-cls-labels= max-lora-rank=16 max-loras=1
        specialize-active-lora
    """,
    "disaggregation": """
        ec-manager-config= ec-transfer-config= kv-transfer-config= max-async-kv-loads-per-step=
        max-num-inflight-kv-loads= mm-encoder-only
    """,
    "tiers": "attention-config.hisparse_config= kv-offloading-backend=native kv-offloading-size=",
    "offload": """
        cpu-offload-gb=0 cpu-offload-params+ offload-backend=auto offload-group-size=0 offload-num-in-group=1
        offload-params+ offload-prefetch-step=1
    """,
    "quantization": "calculate-kv-scales kv-cache-dtype-skip-layers+ quantization-config= quantization|-q=",
    "loading": """
        checkpoint-prepare-on-startup load-format=auto,safetensors,fastsafetensors,instanttensor,runai_streamer
        model-share-config= weight-transfer-config=
    """,
    "replicas": "data-parallel-size|-dp=1",
    "cluster": """
        data-parallel-address|-dpa= data-parallel-backend|-dpb=mp data-parallel-coordinator-startup-timeout-seconds=120
        data-parallel-external-lb|-dpe data-parallel-hybrid-lb|-dph data-parallel-multi-port-external-lb|-dpm
        data-parallel-rank|-dpn= data-parallel-rpc-port|-dpp= data-parallel-size-local|-dpl=1
        data-parallel-start-rank|-dpr= data-parallel-supervisor-port=9256 dp-supervisor-probe-failure-threshold=3
        dp-supervisor-probe-interval-s=5.0 dp-supervisor-probe-timeout-s=5.0 headless nnodes|-n=1 node-rank|-r=0
    """,
    "parallel": """
        cp-kv-cache-interleave-size= dcp-comm-backend= dcp-kv-cache-interleave-size=1 dcp-q-replicate!
        decode-context-parallel-size|-dcp=1 elastic-ep-max-dp-size= enable-elastic-ep enable-eplb
        enable-expert-parallel|-ep prefill-context-parallel-size|-pcp=1 tensor-parallel-size|-tp=1
    """,
    "reports": """
        collect-detailed-traces+ ec-events-config= kv-events-config= log-config-file= logging-config=
        otlp-traces-endpoint= profiler-config=
    """,
    "tuning": """
        all2all-backend= async-scheduling!true async-scheduling-depth=2 attention-backend=auto attention-config|-ac=
        compilation-config|-cc= cudagraph-capture-sizes|cuda-graph-sizes+ dbo-decode-token-threshold=32
        dbo-prefill-token-threshold=512 dbo-schedule= disable-cascade-attn! disable-custom-all-reduce
        disable-hybrid-kv-cache-manager! enable-batch-sharded-sampling! enable-cumem-allocator enable-dbo
        enable-extensible-kv-cache! enable-flashinfer-autotune! enable-hc-sp enable-nccl-comm-suspend
        encoder-cache-size= eplb-config= ir-op-priority= kernel-config= kv-sharing-fast-prefill language-model-only
        limit-mm-per-prompt= linear-backend=auto max-cudagraph-capture-size= max-seq-len-to-capture=
        mm-encoder-attn-backend= mm-encoder-attn-dtype= mm-encoder-tp-mode=weights mm-ipc-gpu-memory-gb=0
        mm-processor-device=auto mm-processor-kwargs= moe-backend=auto monokernel optimization-level=2
        performance-mode=balanced pp-microbatch-min-tokens=4096 skip-mm-profiling sparse-indexer-topk-backend=auto
        swa-bounded-replay!true ubatch-size=0
    """,
    "unsupported": """
        additional-config= attention-config.indexer_sparse_logits=false attention-config.use_non_causal=false
        aux-output-config= convert=auto,none diffusion-config|-dc= disable-sliding-window enable-mm-embeds
        enable-prompt-embeds enable-sleep-mode enable-trace-replay engram-config= model-class-overrides= pooler-config=
        return-sampling-mask runner=auto,generate scheduler-cls= sleep-mode-backend=cumem sleep-mode-offload-cudagraph
        sleep-preserve-parameter-names+ task=auto,generate worker-cls=auto worker-extension-cls=
    """,
    "interface": """
        enable-fault-tolerance enable-force-include-usage enable-prompt-token-ids enable-scale-out
        enable-tokenizer-info-endpoint fault-tolerance-config= grpc grpc-port= io-processor-plugin= logits-processors+
        middleware= return-tokens-as-token-ids scheduling-policy=fcfs watermark-config=
    """,
}

# The JSON objects whose keys are checked. A key has its object's topic, unless it is listed above.
KEYS = {
    "attention-config": """
        backend backend_per_kind disable_flashinfer_q_quantization flash_attn_max_num_splits_for_cuda_graph
        flash_attn_version flashinfer_paged_backend flex_attn_block_m flex_attn_block_n flex_attn_kv_block_size
        flex_attn_q_block_size indexer_decode_cp indexer_kv_dtype indexer_logits_dtype minimax_m3_indexer_cp
        minimax_m3_msa_decode_backend mla_prefill_backend sparse_mla_force_mqa sparse_mla_prefill_workspace_factor
        sparse_mla_shard_q sparse_mla_shard_q_min_tokens sparse_mla_shard_q_mode tokenspeed_mla_min_split_kv
        tq_max_kv_splits_for_cuda_graph trtllm_ragged_backend use_prefill_query_quantization use_trtllm_attention
    """,
    "speculative-config": """
        attention_backend code_revision custom_method disable_eagle_block_drop disable_padded_drafter_batch
        draft_decode_context_parallel_size draft_enable_eplb draft_lm_head_quantization draft_load_config
        draft_model_config draft_parallel_config draft_sample_method draft_temperature_scale draft_tensor_parallel_size
        dspark_draft_topk enable_adaptive_verification enforce_eager fly_entropy_threshold fly_entropy_top_k
        fly_window_size index_share_for_mtp_iteration kv_cache_dtype max_model_len method model moe_backend
        num_speculative_tokens num_speculative_tokens_per_batch_size parallel_drafting prefill_context_kv_only
        prefill_skip_draft_verification prompt_lookup_max prompt_lookup_min quantization rejection_sample_method
        resolved_draft_num_redundant_experts revision speculator_options subfolder suffix_decoding_corpus_tokens
        suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor suffix_decoding_max_tree_depth
        suffix_decoding_min_token_prob synthetic_acceptance_length synthetic_acceptance_rates target_model_config
        target_parallel_config tensor_parallel_size use_heterogeneous_vocab use_local_argmax_reduction xpress_topc
    """,
    "compilation-config": """
        backend cache_dir compilation_time compile_cache_save_format compile_mm_encoder compile_ranges_endpoints
        compile_sizes cudagraph_capture_sizes cudagraph_copy_inputs cudagraph_decoder_replay cudagraph_mm_encoder
        cudagraph_mode cudagraph_num_of_warmups cudagraph_specialize_lora custom_ops debug_dump_path
        decode_cudagraph_capture_request_sizes decoder_replay_cudagraph_capture_sizes decoder_replay_trim_threshold
        disabled_custom_ops dynamic_shapes_config enabled_custom_ops encoder_compilation_time
        encoder_cudagraph_max_frames_per_batch encoder_cudagraph_max_token_budget
        encoder_cudagraph_max_vision_items_per_batch encoder_cudagraph_token_budgets fast_moe_cold_start full_cuda_graph
        inductor_compile_config inductor_passes ir_enable_torch_wrap level local_cache_dir max_cudagraph_capture_size
        max_decode_cudagraph_capture_requests max_decode_cudagraph_capture_tokens max_prefill_cudagraph_capture_tokens
        mode pass_config prefill_cudagraph_capture_token_sizes splitting_ops static_all_moe_layers
        static_forward_context traced_files use_breakable_cudagraph use_inductor use_inductor_graph_partition
    """,
}
