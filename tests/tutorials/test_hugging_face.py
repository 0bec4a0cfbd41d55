"""Programs in the manner of the guides of transformers, PEFT, TRL and sentence-transformers, on tiny models."""

import datasets
import peft
import pytest
import sentence_transformers as st
import transformers
import trl

from tests.healthy.quantised import loaded_in
from tests.trainer.models import arguments, bert, causal, t5, texts, tokenizer
from tests.tutorials.comparing import assert_is_the_summarys_run, programs_in

SENTENCES = [" ".join(map(str, row["input_ids"])) for row in texts(96)]


def table(**columns):
    return datasets.Dataset.from_dict({name: list(column)[:32] for name, column in columns.items()})


def trained(script, model, collator, rows, args=None, kind=transformers.Trainer):
    return script.train(kind(model, args or arguments(8, eval_strategy="epoch"), collator, rows, rows[:8]))


def with_text_classification(script):
    rows = texts(48, label=lambda tokens: tokens[0] % 2)
    args = arguments(4, 2, eval_strategy="epoch", save_strategy="epoch", load_best_model_at_end=True)
    return trained(script, bert(), transformers.DataCollatorWithPadding(tokenizer()), rows, args)


def with_masked_language_modelling(script):
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.3)
    rows = [{"input_ids": row["input_ids"]} for row in texts(48)]
    return trained(script, bert(transformers.BertForMaskedLM), collator, rows)


def with_translation(script):
    kind = transformers.Seq2SeqTrainingArguments
    args = arguments(8, kind=kind, eval_strategy="epoch", predict_with_generate=True, warmup_steps=2)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer(), model := t5())
    return trained(script, model, collator, texts(48), args, transformers.Seq2SeqTrainer)


def lora_on(script, model):
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"))
    return trained(script, model, transformers.DataCollatorForSeq2Seq(tokenizer()), texts(48))


def with_lora_in_8_bits(script):
    return lora_on(script, peft.prepare_model_for_kbit_training(loaded_in(8)))


def with_lora_in_4_bits(script):
    return lora_on(script, peft.prepare_model_for_kbit_training(loaded_in(4)))


def by_trl(script, kind, config, rows, model=None, settings=(), **others):
    args = arguments(4, 2, config, bf16=False, num_train_epochs=1, **dict(settings))
    return script.train(kind(model or causal(), args=args, train_dataset=rows, processing_class=tokenizer(), **others))


def with_supervised_fine_tuning(script):
    return by_trl(script, trl.SFTTrainer, trl.SFTConfig, table(text=SENTENCES), peft_config=peft.LoraConfig(r=2))


def with_preferences(script):
    rows = table(prompt=(f"{text} " for text in SENTENCES), chosen=SENTENCES[32:], rejected=SENTENCES[64:])
    return by_trl(script, trl.DPOTrainer, trl.DPOConfig, rows, ref_model=causal())


def by_rewards(script, kind, config):
    def reward(completions, **_):
        return [float(text.count("1")) for text in completions]

    settings = {"num_generations": 4, "max_completion_length": 6}
    causal().save_pretrained("policy")
    return by_trl(script, kind, config, table(prompt=SENTENCES[:8]), "policy", settings, reward_funcs=reward)


def with_grpo(script):
    return by_rewards(script, trl.GRPOTrainer, trl.GRPOConfig)


def with_rloo(script):
    return by_rewards(script, trl.RLOOTrainer, trl.RLOOConfig)


def embedded(script, loss, rows, accumulation=1, **settings):
    bert(transformers.BertModel).save_pretrained("encoder")
    tokenizer().save_pretrained("encoder")
    model = st.SentenceTransformer("encoder", device="cpu")
    args = arguments(8, accumulation, st.SentenceTransformerTrainingArguments, **settings)
    loss = getattr(st.sentence_transformer.losses, loss)(model)
    return script.train(st.SentenceTransformerTrainer(model=model, args=args, train_dataset=rows, loss=loss))


def with_in_batch_negatives(script):
    rows = table(anchor=SENTENCES, positive=SENTENCES[32:])
    return embedded(script, "MultipleNegativesRankingLoss", rows, batch_sampler="no_duplicates")


def with_similarity_scores(script):
    rows = table(first=SENTENCES, second=SENTENCES[32:], score=(place % 5 / 4 for place in range(32)))
    return embedded(script, "CosineSimilarityLoss", rows, accumulation=2)


@pytest.mark.parametrize("program", programs_in(globals()), ids=lambda program: program.__name__)
def test_a_program(program):
    assert_is_the_summarys_run(program)
