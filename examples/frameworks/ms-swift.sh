#!/usr/bin/env bash
# An ordinary ms-swift command, but for --external_plugins. Flags given to this script replace those below.
exec swift sft \
  --external_plugins "$(python -m kt_kernel.launch.ms_swift_plugin)" \
  --model ibm-granite/granite-3.1-1b-a400m-instruct \
  --use_hf true \
  --template default \
  --dataset examples/frameworks/chats.jsonl \
  --max_length 512 \
  --tuner_type lora \
  --lora_rank 8 \
  --target_modules all-linear \
  --torch_dtype bfloat16 \
  --use_cpu true \
  --per_device_train_batch_size 1 \
  --gradient_accumulation_steps 1 \
  --learning_rate 1e-4 \
  --num_train_epochs 3 \
  --logging_steps 1 \
  --report_to none \
  --output_dir saves/ms-swift \
  "$@"
