"""Ways to run one Hugging Face model that should give one gradient."""

from functools import partial
from inspect import signature

import torch
import transformers

import funcgrad
from field.architectures import ARCHITECTURES, padded

_COMPILED = ("gpt2", "llama", "mixtral", "bert", "vit")


def whole(model, batch):
    model(**batch).loss.backward()


def _with(attention):
    def route(model, batch):
        model.set_attn_implementation(attention)
        whole(model, batch)

    return route


def attention(model, samples):
    return funcgrad.compare(model, _with("eager"), _with("sdpa"), padded(samples))


def checkpointing(model, samples):
    def checkpointed(model, batch):
        model.gradient_checkpointing_enable()
        whole(model, batch)

    return funcgrad.compare(model, whole, checkpointed, padded(samples))


def packing(model, samples):
    """As the library's own collator packs them."""
    packed = transformers.DataCollatorWithFlattening()(
        [{key: sample[key].tolist() for key in ("input_ids", "labels")} for sample in samples]
    )
    packed["use_cache"] = False
    return funcgrad.compare(model, whole, lambda m, _: whole(m, packed), padded(samples))


def left_padding(model, samples):
    """With positions that count from the first real token, and no target for the last pad."""
    left = padded(samples, "left")
    positions = left["attention_mask"].cumsum(1) - 1
    left["labels"] = left["labels"].masked_fill(positions < 1, -100)
    if _takes_positions(model):
        left["position_ids"] = positions.clamp(min=0)
    return funcgrad.compare(model, whole, lambda m, _: whole(m, left), padded(samples))


def compiled(model, samples):
    return funcgrad.check_compile(model, lambda m, batch: m(**batch).loss, padded(samples))


def _takes_positions(model):
    return "position_ids" in signature(model.forward).parameters


def _check(architecture, variant):
    torch.manual_seed(0)
    model = architecture.build(layers=2)
    # At this width the default weights give attention scores near zero, which hide most faults.
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.3)
    return variant(model, architecture.samples(4))


def cases():
    for architecture in ARCHITECTURES:
        model, causal = architecture.build(), architecture.kind in ("causal", "experts")
        for variant, applies in (
            (attention, model.config._attn_implementation == "sdpa"),
            (checkpointing, model.supports_gradient_checkpointing),
            (packing, causal and _takes_positions(model)),
            (left_padding, causal),
            (compiled, architecture.name in _COMPILED and architecture.kind != "classifier"),
        ):
            if applies:
                name = variant.__name__.replace("_", " ")
                yield f"{name}: {architecture}", partial(_check, architecture, variant)
