"""Tiny random models of every family against `transformers`."""

from dataclasses import replace

import numpy as np
import pytest

from ktray.models.model import Model
from tests.support.devices import CPU_AND_GPU, DEVICES
from tests.support.oracle import FP8_KV_TOLERANCE, fp8_kv, logit_error, random_tokens, tolerance
from tests.support.pipeline import Pipeline
from tests.support.tiny import FAMILIES, FORMS, MORE_FAMILIES, tiny_model

QUICK_AS_GGUF = ("glm", "glm_flash", "qwen2_moe", "mixtral", "llama")


def error_of(model, device, **options):
    """Over two chunks of prefill and then decode steps."""
    tokens = random_tokens(model, 90)
    with Pipeline(model.path, device, chunk_size=48, max_batch_size=1, **options) as pipeline:
        (logits,) = pipeline.logits([tokens], prefill=70)
    return logit_error(logits, model.logits(tokens))


def case(family, form):
    """The default suite has each of the further families in one form."""
    quick = family in FAMILIES or form == ("gguf-quant" if family in QUICK_AS_GGUF else "safetensors")
    return pytest.param(family, form, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "form"), [case(f, form) for f in FAMILIES + MORE_FAMILIES for form in FORMS])
def test_logits_match_transformers(family, form, device, record_property):
    error = error_of(tiny_model(family, form), device)
    record_property("error", error)
    assert error < tolerance(device, form)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", [*FAMILIES, *(pytest.param(f, marks=pytest.mark.slow) for f in MORE_FAMILIES)])
def test_logits_with_fp8_kv_match_transformers(family, device, record_property):
    error = error_of(tiny_model(family, "safetensors"), device, kv_dtype="fp8")
    record_property("error", error)
    assert error < FP8_KV_TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_the_error_with_fp8_kv_is_that_of_transformers_with_the_same_rounding(family, record_property):
    """Not to the last bit, since a value near a tie may round either way."""
    model = tiny_model(family, "safetensors")
    with fp8_kv(model.reference):
        error = error_of(model, "cpu", kv_dtype="fp8")
    record_property("error", error)
    assert error < error_of(model, "cpu", kv_dtype="fp8") / 2


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_the_cpus_logits_with_fp8_kv_do_not_depend_on_chunks_or_neighbours(family):
    model = tiny_model(family, "gguf-quant")
    tokens, other = random_tokens(model, 80), random_tokens(model, 37, seed=1)
    with Pipeline(model.path, chunk_size=96, kv_dtype="fp8") as pipeline:
        (whole,) = pipeline.logits([tokens])
        assert np.array_equal(pipeline.logits([other, tokens], prefill=67)[1], whole)


def change_spec(monkeypatch, change):
    original = Model.__init__

    def init(self, *arguments):
        original(self, *arguments)
        self.spec = change(self.spec)

    monkeypatch.setattr(Model, "__init__", init)


def wrong_rope(monkeypatch):
    """As if theta were somewhat off."""

    def change(spec):
        rope = spec.attention.rope
        rope = replace(rope, frequencies=tuple(frequency**1.05 for frequency in rope.frequencies))
        return replace(spec, attention=replace(spec.attention, rope=rope))

    change_spec(monkeypatch, change)


def wrong_router_scale(monkeypatch):
    change_spec(
        monkeypatch,
        lambda spec: replace(spec, routing=replace(spec.routing, scale=spec.routing.scale * 1.25)),
    )


def wrong_expert(monkeypatch):
    """One expert of one layer."""
    original = Model.experts

    def experts(self, layer):
        held = original(self, layer)
        return [held[1], *held[1:]] if layer == self.spec.layers - 1 else held

    monkeypatch.setattr(Model, "experts", experts)


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize("mistake", [wrong_rope, wrong_router_scale, wrong_expert])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_tolerance_for_quantised_weights_catches_a_mistake(family, mistake, device, monkeypatch, record_property):
    mistake(monkeypatch)
    error = error_of(tiny_model(family, "gguf-quant"), device)
    record_property("error", error)
    assert error > tolerance(device, "gguf-quant")


@pytest.mark.parametrize("mistake", [wrong_rope, wrong_router_scale, wrong_expert])
@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_the_tolerance_for_fp8_kv_catches_a_mistake(family, mistake, monkeypatch):
    mistake(monkeypatch)
    assert error_of(tiny_model(family, "safetensors"), "cpu", kv_dtype="fp8") > FP8_KV_TOLERANCE


@pytest.mark.parametrize(("family", "feature"), [("glm", "qk_norm"), ("qwen2_moe", "shared_gate")])
def test_the_tolerance_for_quantised_weights_catches_a_missing_feature(family, feature, monkeypatch):
    change_spec(monkeypatch, lambda spec: replace(spec, **{feature: False}))
    assert error_of(tiny_model(family, "gguf-quant"), "cpu") > tolerance("cpu", "gguf-quant")
