"""One accumulated step of each trainer, audited as it is."""

from functools import partial
from tempfile import TemporaryDirectory

import accelerate
import lightning
import peft
import torch
import transformers
from torch.utils.data import DataLoader

import funcgrad
from field.architectures import ARCHITECTURES, padded

LLAMA = next(architecture for architecture in ARCHITECTURES if architecture.name == "llama")
_TARGETS = {"target_modules": ["q_proj", "v_proj"]}
_ADAPTERS = {
    "LoRA": partial(peft.LoraConfig, r=2, lora_dropout=0.1, **_TARGETS),
    "DoRA": partial(peft.LoraConfig, r=2, use_dora=True, **_TARGETS),
    "AdaLoRA": partial(peft.AdaLoraConfig, init_r=4, target_r=2, total_step=4, **_TARGETS),
    "IA3": peft.IA3Config,
    "LoHa": partial(peft.LoHaConfig, r=2, **_TARGETS),
    "LoKr": partial(peft.LoKrConfig, r=2, **_TARGETS),
    "VeRA": partial(peft.VeraConfig, r=2, **_TARGETS),
    "OFT": partial(peft.OFTConfig, r=0, oft_block_size=4, **_TARGETS),
    "prompt tuning": partial(peft.PromptTuningConfig, num_virtual_tokens=2),
    "prefix tuning": partial(peft.PrefixTuningConfig, num_virtual_tokens=2),
}


def arguments(folder, **more):
    return {
        "output_dir": folder,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "max_steps": 2,
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": True,
    } | more


def audited(train, *given):
    with TemporaryDirectory() as folder:
        return funcgrad.audit(partial(train, folder, *given))


def with_trainer(folder, architecture, adapter=None, **options):
    torch.manual_seed(0)
    model = architecture.build(**options)
    if adapter:
        model = peft.get_peft_model(model, adapter(task_type="CAUSAL_LM"))
    settings = transformers.TrainingArguments(**arguments(folder, remove_unused_columns=False))
    transformers.Trainer(model, settings, padded, architecture.samples(12)).train()


def _equal_lengths():
    """Both libraries average the micro-batches' losses, which is only right for equal counts."""
    return DataLoader([LLAMA.sample(6) for _ in range(12)], 2, shuffle=True, collate_fn=padded)


def with_lightning(folder):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = LLAMA.build()

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 1.0, "precision": "bf16-mixed"}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=folder, **options)
    trainer.fit(Module(), _equal_lengths())


def with_accelerate(_):
    accelerator, model = accelerate.Accelerator(gradient_accumulation_steps=3), LLAMA.build()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, _equal_lengths())
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def cases():
    for architecture in ARCHITECTURES:
        yield f"Trainer: {architecture}", partial(audited, with_trainer, architecture)
    for architecture in ARCHITECTURES:
        if architecture.name in ("mixtral", "qwen3_moe"):
            balanced = partial(with_trainer, output_router_logits=True)
            yield f"Trainer, balance loss: {architecture}", partial(audited, balanced, architecture)
    for name, adapter in _ADAPTERS.items():
        yield f"peft: {name}", partial(audited, with_trainer, LLAMA, adapter)
    yield "Lightning: accumulation", partial(audited, with_lightning)
    yield "accelerate: accumulation", partial(audited, with_accelerate)
