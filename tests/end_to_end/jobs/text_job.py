"""Pretrained models on short texts with one long one among them, under a cap. Argument: "encode" or "generate"."""

import sys

import numpy as np
import torch

import batchfit
from tools.rig.capping import cap_process

torch.set_num_threads(1)
texts = [f"line number {index}" for index in range(2000 if sys.argv[1] == "encode" else 300)]
texts[len(texts) // 2] = "one more word " * 80

if sys.argv[1] == "encode":
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")

    def function(batch):
        return model.encode(batch, batch_size=len(batch))
else:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", padding_side="left", pad_token="<|endoftext|>")

    def function(batch):
        prompts = tokenizer(batch, padding=True, return_tensors="pt")
        return model.generate(**prompts, max_new_tokens=2, pad_token_id=tokenizer.eos_token_id)[:, -2:].numpy()


checked = slice(len(texts) // 2 - 2, len(texts) // 2 + 2)
expected = np.concatenate([function([text]) for text in texts[checked]])
cap_process(200)
outputs = list(batchfit.map_batches(function, texts))
np.testing.assert_allclose(np.concatenate(outputs)[checked], expected, atol=1e-5)
try:
    function(texts[checked.start : checked.start + max(map(len, outputs))])
except RuntimeError as error:
    print("RESULT", sum(map(len, outputs)) == len(texts), batchfit.is_oom(error))
