base_model: ../../model
data_dir: ../../data/train.jsonl
system_prompt: Tidy.
lora: {r: 2, alpha: 4, dropout: 0.3, target_modules: [q_proj, k_proj, gate_proj]}
learning_rate: 0.01
lr_scheduler_type: constant
weight_decay: 0.1
train_batch_size: 3
logging_steps: 1
max_steps: 4
val_rows: 0
gradient_checkpointing: true
