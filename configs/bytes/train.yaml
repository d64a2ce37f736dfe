# A small model from nothing, on bytes, with no download. graph.yaml is the model.
# Its run ends in runs/…/model, which can be another experiment's base_model.

data_dir: ../cleanup/seed.txt
max_seq_length: 128
learning_rate: 4.0e-3
lr_scheduler_type: cosine
weight_decay: 0.1
train_batch_size: 16
num_epochs: 12
eval_steps: 24
save_steps: null
probes: ["Please ", "What time ", "The "]
