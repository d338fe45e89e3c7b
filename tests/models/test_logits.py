"""Tiny random models of every family against `transformers`."""

from dataclasses import replace

import pytest

from ktray.models.model import Model
from tests.support.devices import CPU_AND_GPU, DEVICES
from tests.support.oracle import logit_error, random_tokens, tolerance
from tests.support.pipeline import Pipeline
from tests.support.tiny import FAMILIES, FORMS, MORE_FAMILIES, tiny_model

QUICK_AS_GGUF = ("glm", "qwen2_moe", "mixtral", "llama")


def error_of(model, device):
    """Over two chunks of prefill and then decode steps."""
    tokens = random_tokens(model, 90)
    with Pipeline(model.path, device, chunk_size=48, max_batch_size=1) as pipeline:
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
def test_the_loosest_tolerance_catches_a_mistake(family, mistake, device, monkeypatch, record_property):
    mistake(monkeypatch)
    error = error_of(tiny_model(family, "gguf-quant"), device)
    record_property("error", error)
    assert error > tolerance(device, "gguf-quant")


@pytest.mark.parametrize(("family", "feature"), [("glm", "qk_norm"), ("qwen2_moe", "shared_gate")])
def test_the_loosest_tolerance_catches_a_missing_feature(family, feature, monkeypatch):
    change_spec(monkeypatch, lambda spec: replace(spec, **{feature: False}))
    assert error_of(tiny_model(family, "gguf-quant"), "cpu") > tolerance("cpu", "gguf-quant")
