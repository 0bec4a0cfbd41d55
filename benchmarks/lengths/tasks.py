"""Three tasks on the docstrings of Python's standard library, which are real text and on every machine.

Words and signs are hashed to tokens, and the weights are random, so nothing is downloaded.
"""

import ast
import functools
import random
import re
import sysconfig
import zlib
from pathlib import Path
from typing import NamedTuple

TASKS = ("causal, LoRA", "encoder", "sequence to sequence")
ROWS_PER_UPDATE, LONGEST, VOCABULARY = 32, 384, 4096
_KINDS = (ast.Module, ast.ClassDef, ast.FunctionDef)


class Scale(NamedTuple):
    width: int
    layers: int
    updates: int
    cap_mebibytes: int


SCALES = {"cpu": Scale(192, 4, 12, 300), "cuda": Scale(768, 12, 48, 3072)}


def _tokens(text):
    return [2 + zlib.crc32(word.encode()) % (VOCABULARY - 2) for word in re.findall(r"\w+|\S", text)][:LONGEST]


@functools.cache
def _docstrings():
    """Each with the kind of thing that it describes."""
    trees = (ast.parse(path.read_text()) for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, _KINDS))
    found = [
        (text, _KINDS.index(type(node))) for node in nodes if len(_tokens(text := ast.get_docstring(node) or "")) > 1
    ]
    random.Random(0).shuffle(found)
    return found


def rows_of(task, count):
    """The encoder tells modules, classes and functions apart. The decoder writes a docstring's first paragraph."""

    def labels(text, kind):
        return {"causal, LoRA": _tokens(text), "encoder": kind}.get(task, _tokens(text.partition("\n\n")[0]))

    return [{"input_ids": _tokens(text), "labels": labels(text, kind)} for text, kind in _docstrings()[:count]]


def collate(rows):
    """Pads to the longest row of the batch."""
    import torch
    from torch.nn.utils.rnn import pad_sequence

    ids, labels = ([torch.tensor(row[name]) for row in rows] for name in ("input_ids", "labels"))
    ids = pad_sequence(ids, True)
    labels = pad_sequence(labels, True, -100) if labels[0].ndim else torch.stack(labels)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def model_of(task, scale):
    """Without dropout, so that weights can be compared."""
    import peft
    import transformers

    transformers.set_seed(0)
    width, layers, heads = scale.width, scale.layers, scale.width // 64
    shared = {"vocab_size": VOCABULARY, "pad_token_id": 0}
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": heads}
    if task == "causal, LoRA":
        config = transformers.LlamaConfig(num_hidden_layers=layers, use_cache=False, **shared, **sizes)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        return peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)
    if task == "encoder":
        still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        config = transformers.BertConfig(num_hidden_layers=layers, num_labels=len(_KINDS), **shared, **sizes, **still)
        return transformers.BertForSequenceClassification(config)
    sizes = {"d_model": width, "d_ff": 4 * width, "num_heads": heads, "num_layers": layers // 2}
    config = transformers.T5Config(dropout_rate=0, decoder_start_token_id=1, use_cache=False, **shared, **sizes)
    return transformers.T5ForConditionalGeneration(config)
