base_model: ./model
data_dir: data
system_prompt: Tidy.
lora: {r: 2, alpha: 4, dropout: 0.1, bias: lora_only, target_modules: [q_proj, down_proj]}
learning_rate: 0.002
lr_scheduler_type: cosine
train_batch_size: 2
gradient_accumulation_steps: 2
max_steps: 120
logging_steps: 4
eval_steps: 25
save_steps: 25
save_total_limit: 1
