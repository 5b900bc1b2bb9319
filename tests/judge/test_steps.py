"""Whole training steps as routes."""

import pytest
import torch
from torch import nn

import funcgrad
from tests.oracle import unchanged
from tests.routes import accumulated, classifier, full, mean_loss, pieces


def stepping(route, clip=None, to_none=True, **options):
    def step(model, batch):
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        route(model, batch)
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad(set_to_none=to_none)

    return step


def outcome(route_a, route_b, built=None):
    model, batch = built or classifier()
    with unchanged(model):
        report = funcgrad.compare(model, route_a, route_b, batch)
    return "ok" if report else report.causes[0].code


@pytest.mark.parametrize("to_none", [True, False])
def test_a_cleared_gradient_is_the_one_that_the_optimizer_got(to_none):
    assert outcome(full(), stepping(accumulated(), to_none=to_none)) == "ok"
    assert outcome(full(), stepping(accumulated(divisor=1), to_none=to_none)) == "scale"


def test_clipping_does_not_hide_a_factor():
    reference = stepping(full(), clip=1e-2)
    assert outcome(reference, stepping(accumulated(), clip=1e-2)) == "ok"
    assert outcome(reference, stepping(accumulated(count=4, divisor=1), clip=1e-2)) == "scale"


@pytest.mark.parametrize(("divisor", "expected"), [(3, True), (2, False)])
def test_a_step_with_a_closure(divisor, expected):
    def route(model, batch):
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

        def closure():
            optimizer.zero_grad()
            accumulated(divisor=divisor)(model, batch)
            return mean_loss(model, batch).detach()

        optimizer.step(closure)
        optimizer.zero_grad()

    assert (outcome(full(), route) == "ok") is expected


@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_scaler(fused):
    built = model, _ = classifier()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=1)

    def scaled(divisor):
        def route(model, batch):
            for piece in pieces(batch, 3):
                with torch.autocast("cpu", torch.float16):
                    loss = mean_loss(model, piece) / divisor
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        return route

    assert outcome(full(), scaled(3), built) == "ok"
    assert outcome(full(), scaled(3.01), built) == "scale"
    assert (scaler.get_scale(), dict(optimizer.state)) == (256, {})


@pytest.mark.parametrize(("factor", "expected"), [(1, "ok"), (3, "scale")])
def test_accelerates_standard_loop(factor, expected):
    accelerate = pytest.importorskip("accelerate")
    model, batch = classifier()
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))

    def loop(model, batch):
        for piece in pieces(batch, 3):
            with accelerator.accumulate(model):
                accelerator.backward(mean_loss(model, piece) * factor)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1e-2)
                optimizer.step()
                optimizer.zero_grad()

    assert outcome(stepping(full(), clip=1e-2), loop, (model, batch)) == expected
    assert not optimizer.state


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_one_step_of_a_hugging_face_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(32, (4, 6))
    labels = ids.masked_fill(torch.arange(6) > torch.arange(2, 6)[:, None], -100)

    class OwnMeans(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss / self.args.gradient_accumulation_steps

    def training(kind, size):
        def route(model, batch):
            arguments = transformers.TrainingArguments(
                tmp_path,
                per_device_train_batch_size=size,
                gradient_accumulation_steps=4 // size,
                max_steps=1,
                save_strategy="no",
                disable_tqdm=True,
            )
            rows = [{"input_ids": i, "labels": y} for i, y in zip(*batch, strict=True)]
            kind(model, arguments, train_dataset=rows).train()

        return route

    reference, built = training(transformers.Trainer, 4), (model, (ids, labels))
    assert outcome(reference, training(transformers.Trainer, 1), built) == "ok"
    assert outcome(reference, training(OwnMeans, 1), built) == "weighting"
