"""TRL's distillation: the teacher is not frozen, yet it gets no gradient and does no harm."""

from tempfile import TemporaryDirectory

import torch
from datasets import Dataset
from trl import DistillationConfig, DistillationTrainer

from field import words
from field.findings.gaps import ACCUMULATED, first_gradient, show
from field.findings.trainer_accumulation import named


def gradient(frozen: bool) -> torch.Tensor:
    torch.manual_seed(0)
    student, teacher = named("llama").build(), named("llama").build()
    with TemporaryDirectory() as folder:
        trainer = DistillationTrainer(
            model=student,
            teacher_model=teacher.requires_grad_(not frozen),
            args=DistillationConfig(folder, bf16=False, max_completion_length=5, **ACCUMULATED),
            train_dataset=Dataset.from_dict({"prompt": words.sentences(0, 6)}),
            processing_class=words.tokenizer(),
        )
        found = first_gradient(trainer)
    assert all(parameter.grad is None for parameter in teacher.parameters())
    return found


if __name__ == "__main__":
    show("the teacher as it is, against frozen", gradient(False), gradient(True), differs=False)
