# axolotl train examples/frameworks/axolotl.yaml
# An ordinary Axolotl config, but for the first line.
kt_moe: true

base_model: ibm-granite/granite-3.1-1b-a400m-instruct
datasets:
  - path: examples/frameworks/chats.jsonl
    type: chat_template
sequence_len: 512

adapter: lora
lora_r: 8
lora_alpha: 16
lora_dropout: 0.05
lora_target_linear: true

output_dir: saves/axolotl
logging_steps: 1
micro_batch_size: 1
gradient_accumulation_steps: 1
gradient_checkpointing: true
num_epochs: 3
optimizer: adamw_torch
learning_rate: 1.0e-4
bf16: true
