"""Ways to tune a pretrained model: LoRA, adapters, prompts and prefixes."""
