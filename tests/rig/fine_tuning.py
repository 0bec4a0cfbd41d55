"""LoRA fine-tuning of a small language model on padded text, at a batch that does not fit under `CAP` MiB."""

import random

import peft
import torch
import transformers

CAP, BATCH_SIZE, ROWS = 300, 48, 144
_NAME = "distilbert/distilgpt2"
_WORDS = ["the", "a", "small", "large", "cat", "dog", "sees", "follows", "sleeps", "near", "river", "and", "then"]


def trainer(device, rows=ROWS, **arguments):
    """Only a CPU gets the pretrained weights, since a machine with a card may have no network."""
    transformers.set_seed(0)
    still = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    rng = random.Random(0)
    texts = [[rng.choice(_WORDS) for _ in range(rng.randint(3, 16))] for _ in range(rows)]
    if device == "cpu":
        model = transformers.AutoModelForCausalLM.from_pretrained(_NAME, **still)
        tokens = transformers.AutoTokenizer.from_pretrained(_NAME)(list(map(" ".join, texts)))["input_ids"]
    else:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, **still))
        tokens = [[1 + _WORDS.index(word) for word in text] for text in texts]
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=4, fan_in_fan_out=True))
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "output_dir": "run", "logging_steps": 1}
    recipe = {"per_device_train_batch_size": BATCH_SIZE, "learning_rate": 1e-3, "num_train_epochs": 1}
    args = transformers.TrainingArguments(use_cpu=device == "cpu", **quiet | recipe | arguments)
    return transformers.Trainer(adapted, args, _pad, [{"input_ids": row} for row in tokens])


def _pad(rows):
    labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True, -100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels.ge(0).long(), "labels": labels}


def warm_up(device):
    """Loads what is lazy, before a cap is set."""
    trainer(device, rows=2).train()
