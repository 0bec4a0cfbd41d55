"""Fine-tuning jobs whose batches are too large. The first is LoRA on padded text, which does not fit in `CAP` MiB."""

import random

import peft
import torch
import transformers

CAP, BATCH_SIZE, ROWS = 300, 48, 144
_NAME = "distilbert/distilgpt2"
_WORDS = ["the", "a", "small", "large", "cat", "dog", "sees", "follows", "sleeps", "near", "river", "and", "then"]
_QUIET = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "output_dir": "run", "logging_steps": 1}
#: Adam would blow the rounding of a gradient of 0 up to a whole step.
_SGD = {"optim": "sgd", "learning_rate": 0.1, "num_train_epochs": 1}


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
    recipe = {"per_device_train_batch_size": BATCH_SIZE, "learning_rate": 1e-3, "num_train_epochs": 1}
    args = transformers.TrainingArguments(use_cpu=device == "cpu", **_QUIET | recipe | arguments)
    return transformers.Trainer(adapted, args, pad, [{"input_ids": row} for row in tokens])


def sentence_encoder(device):
    """Without dropout. A machine with a card gets the same layers with random weights."""
    from sentence_transformers import SentenceTransformer
    from tokenizers import Tokenizer, models, pre_tokenizers

    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    if device == "cpu":
        return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=device, config_kwargs=still)
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    transformers.BertModel(transformers.BertConfig(**sizes, **still)).save_pretrained("encoder")
    words = Tokenizer(models.WordLevel({word: place for place, word in enumerate(["[PAD]", *_WORDS])}, "[PAD]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]").save_pretrained("encoder")
    return SentenceTransformer("encoder", device=device)


def pairs(count, words=40):
    rng = random.Random(0)
    return {name: [" ".join(rng.choices(_WORDS, k=words)) for _ in range(count)] for name in ("anchor", "positive")}


def contrastive_trainer(device, rows=128):
    """sentence-transformers' own trainer, with in-batch negatives."""
    import datasets
    import sentence_transformers
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    transformers.set_seed(0)
    model = sentence_encoder(device)
    args = sentence_transformers.SentenceTransformerTrainingArguments(
        per_device_train_batch_size=64, use_cpu=device == "cpu", **_QUIET, **_SGD
    )
    loss = MultipleNegativesRankingLoss(model)
    return sentence_transformers.SentenceTransformerTrainer(
        model, args, datasets.Dataset.from_dict(pairs(rows)), loss=loss
    )


def one_row_trainer(device, rows=3):
    """A 12-layer Llama, one row of which needs about twice the cap."""
    transformers.set_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 12, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, **sizes))
    args = transformers.TrainingArguments(per_device_train_batch_size=1, use_cpu=device == "cpu", **_QUIET, **_SGD)
    return transformers.Trainer(
        model, args, pad, [{"input_ids": row} for row in torch.randint(512, (rows, 2560)).tolist()]
    )


def pad(rows):
    labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True, -100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels.ge(0).long(), "labels": labels}


def warm_up(device):
    """Loads what is lazy, before a cap is set."""
    trainer(device, rows=2).train()
