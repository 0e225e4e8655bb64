# kt-moe run llamafactory-cli train examples/frameworks/llamafactory.yaml
# An ordinary LLaMA-Factory config: nothing in it is ours. Leave `use_kt` out; that belongs to another library.
model_name_or_path: Qwen/Qwen3-30B-A3B

stage: sft
do_train: true
finetuning_type: lora
lora_rank: 8
lora_target: all

dataset_dir: examples/frameworks
dataset: chats
template: qwen3_nothink
cutoff_len: 512

output_dir: saves/llamafactory
logging_steps: 1
save_steps: 100
report_to: none

per_device_train_batch_size: 1
gradient_accumulation_steps: 1
learning_rate: 1.0e-4
num_train_epochs: 3.0
lr_scheduler_type: cosine
use_cpu: true
bf16: true
