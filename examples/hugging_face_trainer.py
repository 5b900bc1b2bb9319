"""Does one accumulated step of the Hugging Face Trainer give the full batch's gradient?

It needs the `huggingface` extra.
"""

import tempfile

import torch
import transformers as hf

import funcgrad


class KeepGradients(hf.TrainerCallback):
    """The Trainer clears .grad after its step, so take the gradients just before."""

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.grads = [p.grad.clone() for p in model.parameters()]


def full_batch(model, batch):
    model(**batch).loss.backward()


def trainer_step(compute_loss_func=None):
    def route(model, batch):
        keep, size = KeepGradients(), len(batch["labels"])
        samples = [{key: value[i] for key, value in batch.items()} for i in range(size)]
        with tempfile.TemporaryDirectory() as folder:
            args = hf.TrainingArguments(
                folder,
                per_device_train_batch_size=size // 4,
                gradient_accumulation_steps=4,
                max_steps=1,
                max_grad_norm=0,
                use_cpu=True,
                save_strategy="no",
                disable_tqdm=True,
            )
            trainer = hf.Trainer(
                model,
                args,
                train_dataset=samples,
                callbacks=[keep],
                compute_loss_func=compute_loss_func,
            )
            trainer.remove_callback(hf.PrinterCallback)
            trainer.train()
        for parameter, grad in zip(model.parameters(), keep.grads, strict=True):
            parameter.grad = grad

    return route


def own_mean(outputs, labels, num_items_in_batch):
    """A custom loss that ignores `num_items_in_batch`."""
    scores = outputs.logits[:, :-1].flatten(0, 1)
    return torch.nn.functional.cross_entropy(scores, labels[:, 1:].flatten()) / 4


def main():
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = hf.LlamaForCausalLM(config)
    ids = torch.randint(50, (8, 10))
    mask = torch.arange(10) < torch.randint(3, 11, (8, 1))
    labels = ids.masked_fill(~mask, -100)
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}

    reports = [
        funcgrad.compare(model, full_batch, trainer_step(loss), batch) for loss in (None, own_mean)
    ]
    print("The model's loss:", reports[0], "A custom loss:", reports[1], sep="\n\n")
    return reports


if __name__ == "__main__":
    main()
