"""What the scripts share: the gradient of a trainer's first step, and a gap that must be there."""

import torch
from transformers import TrainerCallback

STEP = {"max_steps": 1, "max_grad_norm": 0, "save_strategy": "no", "report_to": [], "use_cpu": True}
STEP |= {"disable_tqdm": True, "logging_strategy": "no"}
ACCUMULATED = STEP | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
WHOLE = STEP | {"per_device_train_batch_size": 6}


def first_gradient(trainer):
    found = []

    class Reader(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            found.extend(p.grad.flatten().clone() for p in model.parameters() if p.grad is not None)

    trainer.callback_handler.callbacks = [trainer.callback_handler.callbacks[0], Reader()]
    trainer.train()
    return torch.cat(found)


def show(label, found, right, differs=True):
    """float32 leaves about 2e-7. A control must stay near that, and a finding far above it."""
    gap, size = float((found - right).norm() / right.norm()), float(found.norm() / right.norm())
    print(f"{label}: relative gap {gap:.1e}, {size:.2f} times the norm")
    assert gap > 1e-4 if differs else gap < 1e-6
