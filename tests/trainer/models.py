"""Tiny models, padded rows and trainers for the Hugging Face tests. Nothing is downloaded."""

import random

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence

from batchfit.transformers import attach

WORDS = 50


def causal(**config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=WORDS, **sizes | config))


def bert(kind=transformers.BertForSequenceClassification):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return kind(transformers.BertConfig(vocab_size=WORDS, **sizes, **still))


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}
    config = transformers.T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def texts(count=116, label=lambda tokens: tokens):
    rng = random.Random(0)
    rows = [[rng.randrange(2, WORDS) for _ in range(rng.randint(3, 12))] for _ in range(count)]
    return [{"input_ids": tokens, "labels": label(tokens)} for tokens in rows]


def pad(rows):
    def padded(name, value):
        columns = [torch.tensor(row[name]) for row in rows]
        return pad_sequence(columns, True, value) if columns[0].ndim else torch.stack(columns)

    tokens = padded("input_ids", 0)
    return {"input_ids": tokens, "attention_mask": tokens.ne(0).long(), "labels": padded("labels", -100)}


class Gate:
    """Raises a stand-in error over `rows` rows in training, or over `eval_rows` outside it. It notes what ran."""

    def __init__(self, model, rows=10**9, eval_rows=10**9):
        self.rows, self.eval_rows, self.sizes = rows, eval_rows, []
        for layer in model.modules():
            if getattr(layer, "num_embeddings", None) == WORDS:
                layer.register_forward_hook(self)

    def __call__(self, layer, inputs, output):
        if len(output) > (self.rows if torch.is_grad_enabled() else self.eval_rows):
            raise torch.OutOfMemoryError
        self.sizes.append(len(output))


def arguments(size=48, accumulation=1, kind=transformers.TrainingArguments, **others):
    """SGD, since Adam would blow the rounding of a gradient of 0 up to a whole step."""
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True, "output_dir": "run"}
    recipe = {"optim": "sgd", "learning_rate": 0.1, "num_train_epochs": 2, "logging_steps": 1}
    return kind(per_device_train_batch_size=size, gradient_accumulation_steps=accumulation, **quiet | recipe | others)


def trainer(model, args=None, rows=None, kind=transformers.Trainer, **others):
    made = kind(model, args or arguments(), pad, texts() if rows is None else rows, **others)
    made.remove_callback(transformers.PrinterCallback)
    return made


def logged(trained, name):
    return [entry[name] for entry in trained.state.log_history if name in entry]


def assert_same_weights(first, second, atol=1e-6):
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=atol)


def both_ways(make, rows=13, **options):
    """With batchfit where only `rows` rows fit, and plainly where all do."""
    (plain := make()).train()
    Gate((ours := make()).model, rows)
    finder = attach(ours, verbose=False, **options)
    ours.train()
    assert_same_weights(ours, plain)
    assert logged(ours, "loss") == pytest.approx(logged(plain, "loss"), abs=1e-3)
    assert logged(ours, "learning_rate") == logged(plain, "learning_rate")
    return finder


def sizes(finder):
    return finder.result.batch_size, finder.result.accumulation_steps


def tokenizer():
    words = Tokenizer(models.WordLevel({str(word): word for word in range(WORDS)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1", mask_token="2")
