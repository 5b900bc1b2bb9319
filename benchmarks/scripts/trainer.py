"""`trainer.py STEPS` fine-tunes all of distilgpt2 with Hugging Face's Trainer, on padded texts."""

import sys
import tempfile

import torch
import transformers

NAME = "distilbert/distilgpt2"
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
torch.manual_seed(0)
rows = [{"input_ids": torch.randint(50_000, (24 + i * 7 % 40,)).tolist()} for i in range(64)]
with tempfile.TemporaryDirectory() as folder:
    settings = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=int(sys.argv[1]),
        save_strategy="no",
        use_cpu=True,
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    transformers.Trainer(model, settings, collator, rows).train()
