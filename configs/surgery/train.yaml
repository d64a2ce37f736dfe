# Surgery on SmolLM2: graph.yaml loops some layers, drops others, and gates in a new block.
# The pretrained parts stay frozen and take LoRA. The new modules train in full.

base_model: HuggingFaceTB/SmolLM2-135M-Instruct
data_dir: ../cleanup/seed.txt
max_seq_length: 64
lora: {r: 8, alpha: 16, target_modules: [q_proj, v_proj]}
learning_rate: 1.0e-3
train_batch_size: 16
num_epochs: 2
eval_steps: 12
