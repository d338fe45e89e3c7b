"""llama.cpp, as an oracle and a quantiser. It comes with the `peers` extra, and is imported on first use."""

import contextlib
import ctypes
import os

import numpy as np


def llama_logits(path, tokens, beta_fast=None):
    """[tokens, vocabulary], with a float32 KV cache so that float weights give an exact answer."""
    import llama_cpp as llama

    with contextlib.ExitStack() as cleanup:
        llama.llama_backend_init()
        model_settings = llama.llama_model_default_params()
        model_settings.n_gpu_layers = 0
        model_settings.check_tensors = True
        model_settings.use_extra_bufts = False  # repacking would copy the weights
        model = llama.llama_model_load_from_file(os.fsencode(path), model_settings)
        assert model, f"llama.cpp cannot load {path}"
        cleanup.callback(llama.llama_model_free, model)

        settings = llama.llama_context_default_params()
        settings.n_ctx = settings.n_batch = max(len(tokens), 256)
        settings.n_threads = settings.n_threads_batch = _threads()
        settings.type_k = settings.type_v = llama.GGML_TYPE_F32
        settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        if beta_fast:
            settings.yarn_beta_fast = beta_fast  # which llama.cpp does not take from the file
        context = llama.llama_init_from_model(model, settings)
        assert context, f"llama.cpp cannot run {path}"
        cleanup.callback(llama.llama_free, context)

        batch = llama.llama_batch_init(len(tokens), 0, 1)
        cleanup.callback(llama.llama_batch_free, batch)
        batch.n_tokens = len(tokens)
        for position, token in enumerate(tokens):
            batch.token[position] = int(token)
            batch.pos[position] = position
            batch.n_seq_id[position] = 1
            batch.seq_id[position][0] = 0
            batch.logits[position] = True
        status = llama.llama_decode(context, batch)
        assert status == 0, f"llama_decode returned {status}"

        vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        return np.ctypeslib.as_array(llama.llama_get_logits(context), (len(tokens), vocab_size)).copy()


def quantize(source, target, mix):
    """`mix` is a name such as Q4_K_M, for which llama.cpp chooses each tensor's type."""
    import llama_cpp as llama

    llama.llama_backend_init()
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{mix}")
    settings.nthread = _threads()
    status = llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(settings))
    assert status == 0, f"llama.cpp cannot quantise {source}"


def _threads():
    return min(len(os.sched_getaffinity(0)), 8)
