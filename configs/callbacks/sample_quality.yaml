# Score unprompted samples beside real text: entropy, perplexity under GPT-2 (a download), and MAUVE
trainer:
  callbacks+:
    - class_path: lightning_lm.callbacks.SampleQuality
      init_args:
        count: 64
        judge: openai-community/gpt2
