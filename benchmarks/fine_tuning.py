"""Language models as people fine-tune them: `python -m benchmarks.fine_tuning`."""

import argparse
import copy
import sys
import warnings
from contextlib import suppress
from functools import partial

import peft
import torch
import torch.nn.functional as F
import transformers as hf
from tabulate import tabulate

import funcgrad
from benchmarks.contenders import MAX_NORM, versions
from benchmarks.timing import best_times, peak_bytes
from benchmarks.workloads import plain_pass

SIZES = {"vocab_size": 2000, "hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
WIDE = {**SIZES, "intermediate_size": 512, "num_key_value_heads": 2, "use_cache": False}


def llama(reentrant):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**WIDE))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def mixtral(**options):
    return hf.MixtralForCausalLM(hf.MixtralConfig(**WIDE, num_local_experts=8, **options))


AWKWARD = {
    "Llama, checkpointing": partial(llama, False),
    "Llama, reentrant checkpointing": partial(llama, True),
    "Bloom": lambda: hf.BloomForCausalLM(hf.BloomConfig(**SIZES)),
    "Mixtral": mixtral,
    "Mixtral, eager experts": partial(mixtral, experts_implementation="eager"),
}


def own_loss(model, ids):
    return model(input_ids=ids, labels=ids).loss


def looped_gradients(model, loss_fn, ids):
    for sample in ids.split(1):
        loss_fn(model, sample).backward()
        yield [p.grad for p in model.parameters() if p.requires_grad]
        model.zero_grad()


def looped_norms(model, ids):
    each = looped_gradients(model, own_loss, ids)
    return torch.stack([torch.nn.utils.get_total_norm(gradient) for gradient in each])


def norms_by(package, model, ids):
    return lambda: package.per_sample_grads(model, own_loss, ids).norms()


def awkward_norms():
    table = []
    for name, build in AWKWARD.items():
        model, ids = build().train(), torch.randint(SIZES["vocab_size"], (16, 64))
        runs = {"Loop": partial(looped_norms, model, ids)}
        for version, prepare in versions(norms_by).items():
            with suppress(ImportError):  # The released commit, in a checkout without its history.
                runs[version] = prepare(model, ids)
        torch.testing.assert_close(runs["funcgrad"](), runs["Loop"](), rtol=1e-3, atol=0)
        plain = partial(plain_pass, model, ids, own_loss)
        times = best_times({"plain": plain, **runs}, 2, once=["Loop"])
        passes = [times[method] / times["plain"] for method in runs]
        engine = funcgrad.per_sample_grads(model, own_loss, ids).engine.name
        table.append([name, engine, f"{1000 * times['plain']:.0f} ms", *passes])
    headers = ["Norms of 16 x 64 tokens", "Engine", "One plain pass", *runs]
    print(tabulate(table, headers, "github", floatfmt=".2f"), end="\n\n")


def token_losses(model, ids):
    """Each sentence's mean loss. Opacus needs one row of positions a sentence."""
    positions = torch.arange(ids.shape[1]).expand_as(ids)
    logits = model(ids, position_ids=positions).logits
    targets = F.pad(ids[:, 1:], (0, 1), value=-100)
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return losses.view_as(ids).sum(1) / (ids.shape[1] - 1)


def trained(model):
    return [p for p in model.parameters() if p.requires_grad]


def funcgrad_step(package, model, ids, noise):
    params = trained(model)
    optimizer = torch.optim.SGD(params, lr=0)

    def step():
        grads = package.per_sample_grads(model, token_losses, ids, advance_rng=True)
        for parameter, total in zip(params, grads.clipped_sum(MAX_NORM).values(), strict=True):
            parameter.grad = total.add_(torch.randn_like(total), alpha=noise * MAX_NORM)
        optimizer.step()
        sums = [p.grad for p in params]
        optimizer.zero_grad()
        return sums

    return step


def opacus_step(mode, model, ids, noise):
    from opacus.grad_sample.utils import wrap_model
    from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping

    twice = mode in ("ghost", "fast")
    options = {"max_grad_norm": MAX_NORM, "use_ghost_clipping": mode == "ghost"} if twice else {}
    kind = "ghost" if twice else mode
    wrapped = wrap_model(copy.deepcopy(model).train(), kind, loss_reduction="sum", **options)
    params = trained(wrapped)
    optimizer = (DPOptimizerFastGradientClipping if twice else DPOptimizer)(
        torch.optim.SGD(params, lr=0),
        noise_multiplier=noise,
        max_grad_norm=MAX_NORM,
        expected_batch_size=len(ids),
        loss_reduction="sum",
    )

    def step():
        losses = token_losses(wrapped, ids)
        if twice:
            DPTensorFastGradientClipping(wrapped, optimizer, losses, "sum").backward()
        else:
            losses.sum().backward()
        optimizer.step()
        sums = [p.grad for p in params]
        optimizer.zero_grad(set_to_none=True)
        return sums

    return step


STEPS = {
    "Opacus hooks": partial(opacus_step, "hooks"),
    "Opacus functorch": partial(opacus_step, "functorch"),
    "Opacus expanded weights": partial(opacus_step, "ew"),
    "Opacus fast clipping": partial(opacus_step, "fast"),
    "Opacus ghost clipping": partial(opacus_step, "ghost"),
    **versions(funcgrad_step),
}


def fault_of(prepare, model, ids, expected):
    """Why a method cannot be used, judged without noise or dropout; None if it is right."""
    try:
        sums = prepare(model, ids, 0.0)()
    except Exception as error:
        print(f"{error!r:.150}", file=sys.stderr)
        return "raises"
    right = all((a - b).norm() <= 1e-3 * b.norm() for a, b in zip(sums, expected, strict=True))
    return None if right else "wrong"


def distilgpt2(lora, **options):
    model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **options)
    if lora:
        config = peft.LoraConfig(r=8, fan_in_fan_out=True, init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    return model.train()


def private_step(lora):
    """By method: the seconds and peak MiB of one step, or why there are none."""
    ids = torch.randint(50_000, (8, 64))
    steady, few = distilgpt2(lora, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0), ids[:2, :16]
    expected = [torch.zeros_like(p) for p in trained(steady)]
    for gradient in looped_gradients(steady, token_losses, few):
        scale = min(1, MAX_NORM / float(torch.nn.utils.get_total_norm(gradient)))
        expected = [total + scale * part for total, part in zip(expected, gradient, strict=True)]
    cells = {name: fault_of(prepare, steady, few, expected) for name, prepare in STEPS.items()}
    assert cells["funcgrad"] is None
    model = distilgpt2(lora)
    runs = {name: STEPS[name](model, ids, 1.0) for name, fault in cells.items() if fault is None}
    peaks = {name: peak_bytes(run) for name, run in runs.items()}
    times = best_times(runs, 1)
    cells |= {name: f"{times[name]:.2f} ({peaks[name] / 2**20:.0f})" for name in runs}
    peers = [spent for name, spent in times.items() if name.startswith("Opacus")]
    return cells | {"Speed over the fastest right mode": f"{min(peers) / times['funcgrad']:.2f}"}


def private_steps(kinds):
    columns = {kind: private_step(lora=kind == "LoRA") for kind in kinds}
    table = [[name, *(cells[name] for cells in columns.values())] for name in columns[kinds[0]]]
    headers = ["A DP-SGD step on 8 x 64 tokens: seconds (peak MiB)", *columns]
    print(tabulate(table, headers, "github", disable_numparse=True), end="\n\n")


def main():
    jobs = ["Norms", "All weights", "LoRA"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    chosen = parser.parse_args().jobs
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    if "Norms" in chosen:
        awkward_norms()
    if kinds := [job for job in chosen if job != "Norms"]:
        private_steps(kinds)


if __name__ == "__main__":
    main()
