"""The flags of KTransformers' server, v0.2 and v0.3, by what becomes of them."""

# Each sets one field of `Settings`.
CARRIED = {
    "gguf_path": "model",
    "model_name": "model_name",
    "cpu_infer": "expert_threads",
    "cache_lens": "kv_tokens",
    "length": "context_length",
    "max_new_tokens": "max_tokens",
    "chunk_size": "chunk_size",
    "max_batch_size": "max_batch_size",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "force_think": "force_think",
    "use_cuda_graph": "cuda_graphs",
}

# What these become depends on the model or on their value, or is an option of the command and not of `Settings`.
INTERPRETED = {
    *("model_path", "optimize_config_path", "log_level", "cache_8bit", "cpu_memory_size_GB"),
    *("host", "port", "api_key", "ssl_keyfile", "ssl_certfile"),
}

EXPLAINED = {
    "architectures": "the model's files name their architecture",
    "backend_type": "ktray has one back end, which batches requests",
    "device": "the rule file or the planner chooses the GPUs",
    "fast_safetensors": "ktray has one way of reading weights",
    "cache_q4": "the smallest KV type is that of --cache_8bit",
    "page_size": "ktray's KV pages always hold 16 tokens",
    "web": "ktray always has its page, at /",
    "web_cross_domain": "to let other pages call the API, add --cors-origins ORIGINS",
    "tp": "ktray splits a model by layers, not by tensors",
    "kvc2_config_dir": "for a prefix cache on disk, add --cache-dir FOLDER",
    "memory_gpu_only": "to cache prefixes on the GPU alone, add --cache-ram 0",
    "utilization_percentage": "--cache_lens sets the size of the KV pool",
}

WITHOUT_COUNTERPART = {
    # loading
    *("gpu_split", "load_q4", "low_mem", "no_flash_attn", "q4_gguf_path", "experts_per_token", "rope_alpha"),
    *("rope_scale", "draft_gguf_path", "draft_model_dir", "draft_model_path", "no_draft_scale", "ngram_decoding"),
    # scheduling
    *("batch_size", "max_chunk_size", "max_response_tokens", "paged", "sched_strategy", "total_context"),
    # sampling
    *("ban_strings", "dynamic_temperature", "healing", "json_mode", "skew", "smoothing_factor", "top_a", "typical"),
    # chatting in a terminal
    *("amnesia", "botname", "mode", "modes", "no_code_formatting", "print_timings", "prompt_file"),
    *("response_chunk", "system_prompt", "username"),
    # logs, and the web page's store
    *("backup_count", "log_dir", "log_file", "assistant_store_dir", "file_upload_dir"),
    *("db_database", "db_host", "db_name", "db_pool_size", "db_port", "db_type", "user_algorithm", "user_secret_key"),
}

ALIASES = {
    "model_dir": "model_path",
    "optimize_rule_path": "optimize_config_path",
    "chunk_prefill_size": "chunk_size",
    "type": "backend_type",
}

# Every spelling, and the flag that it stands for.
SPELLINGS = {name: name for name in (*CARRIED, *INTERPRETED, *EXPLAINED, *WITHOUT_COUNTERPART)} | ALIASES
