"""A tiny language model, as the real bitsandbytes loads it."""

import transformers

from tests.trainer.models import causal


def loaded_in(bits):
    causal(hidden_size=64, intermediate_size=64).save_pretrained("plain")
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    return transformers.AutoModelForCausalLM.from_pretrained("plain", quantization_config=config, device_map="cpu")
