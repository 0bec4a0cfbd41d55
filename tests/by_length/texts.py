"""Rows of uneven length, small Hugging Face models for them, and a record of what goes through a model."""

import dataclasses
import functools
import os
import queue
import traceback
from unittest import mock

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from batchfit._data.nodes import arrays_in
from batchfit.transformers import attach

VOCABULARY, PAD = 50, 1
#: So that rows differ in their loss, as they do after some training.
_LIVELY = {"initializer_range": 0.3}


def lengths(count, median=12, longest=96, seed=0):
    drawn = np.random.default_rng(seed).lognormal(np.log(median), 0.9, count).round().clip(2, longest).astype(int)
    drawn[count // 3] = longest
    return drawn.tolist()


def tokens(all_lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(2, VOCABULARY, (length,), generator=generator) for length in all_lengths]


def padded(rows, value, side="right", width=0):
    filled = pad_sequence([*rows, rows[0].new_zeros(width, *rows[0].shape[1:])], True, value, side)
    return filled[:-1]


def for_a_language_model(rows, side="right", width=0):
    ids = padded(rows, PAD, side, width)
    labels = padded([torch.cat([torch.tensor([-100]), row[1:]]) for row in rows], -100, side, width)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long(), "labels": labels}


def for_a_classifier(rows):
    ids = padded(rows, PAD)
    labels = torch.stack([row[0] % 3 for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != PAD).long(), "token_type_ids": ids * 0, "labels": labels}


def for_a_translator(pairs):
    ids = padded([source for source, _ in pairs], PAD)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long(), "labels": padded([row for _, row in pairs], -100)}


def _built(kind, config):
    torch.manual_seed(0)
    return kind(config)


def llama(width=16, layers=1):
    sizes = {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_attention_heads": 2,
        "num_hidden_layers": layers,
    }
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, pad_token_id=PAD, use_cache=False, **sizes, **_LIVELY)
    return _built(transformers.LlamaForCausalLM, config)


def gpt2():
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=16, n_layer=1, n_head=2, use_cache=False, **drops)
    return _built(transformers.GPT2LMHeadModel, config)


def bert(dropout=0.0):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    drops = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = transformers.BertConfig(vocab_size=VOCABULARY, pad_token_id=PAD, num_labels=3, **sizes, **drops, **_LIVELY)
    return _built(transformers.BertForSequenceClassification, config)


def t5():
    sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_heads": 2, "num_layers": 1}
    config = transformers.T5Config(vocab_size=VOCABULARY, dropout_rate=0, decoder_start_token_id=0, **sizes)
    return _built(transformers.T5ForConditionalGeneration, config)


def with_room_for(positions, model):
    def require_room(module, inputs):
        if inputs[0].numel() > positions:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(require_room)
    return model


def simulated_seconds(cost_of_a_pass, run, batch):
    """The pass still runs. It takes a fixed time, and a unit for each position of its sequences."""
    run(batch)
    sequences = {array.shape[:2] for array in arrays_in(batch) if len(array.shape) > 1}
    return cost_of_a_pass + sum(rows * width for rows, width in sequences)


def is_a_rehearsal():
    names = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
    return not names.isdisjoint({"looked_at", "evidence_of", "rehearse", "numbers"})


def _note_pass(passes, module, inputs, output):
    """In training at its backward pass, since a pass that takes a new path is checked and run again."""
    note = functools.partial(tuple if is_a_rehearsal() else passes.put, tuple(inputs[0].shape[:2]))
    _ = output.register_hook(lambda _: note() and None) if output.requires_grad else note()


class Passes:
    """The shape of the tokens or frames in each pass that counts."""

    def __init__(self, model):
        # A list would be an effect of the step, and a branch a line that no check has run.
        self._queue, self._shapes = queue.SimpleQueue(), []
        first = getattr(model, "encoder", model).get_input_embeddings() if hasattr(model, "config") else model.first
        first.register_forward_hook(functools.partial(_note_pass, self._queue))

    @property
    def shapes(self):
        while not self._queue.empty():
            self._shapes.append(self._queue.get())
        return self._shapes

    @property
    def positions(self):
        return sum(rows * width for rows, width in self.shapes)


@dataclasses.dataclass
class Run:
    trainer: transformers.Trainer
    finder: object
    passes: Passes

    @property
    def weights(self):
        return weights_of(self.trainer.model)


def weights_of(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def distance(ours, own, start):
    return float((ours - own).norm() / (own - start).norm())


def trainer_for(model, rows, collate, size=32, accumulation=1, kind=transformers.Trainer, **arguments):
    settings = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "output_dir": "run", "use_cpu": True}
    settings |= {"optim": "sgd", "learning_rate": 0.1, "num_train_epochs": 1, "logging_steps": 1}
    settings |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    with mock.patch.dict(os.environ):
        args = transformers.TrainingArguments(remove_unused_columns=False, **settings | arguments)
    trainer = kind(model, args, collate, rows)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def train(model, rows, collate, size=32, accumulation=1, options=None, **arguments):
    """Without `options` it is the own run."""
    trainer = trainer_for(model, rows, collate, size, accumulation, **arguments)
    finder, passes = None if options is None else attach(trainer, **options), Passes(model)

    class AfterTheSearch(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            passes.shapes.clear()

    trainer.add_callback(AfterTheSearch())
    trainer.train()
    return Run(trainer, finder, passes)
