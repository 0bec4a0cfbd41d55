import json

import torch
import transformers

config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (960, 8), generator=torch.manual_seed(0))]
quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
args = transformers.TrainingArguments("run", per_device_train_batch_size=48, num_train_epochs=1, **quiet)
trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), args, train_dataset=rows)
print(f"TRAINED {json.dumps({'updates': trainer.train().global_step})}\n", end="")  # in one write, for ranks
