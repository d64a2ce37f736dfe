# A small model learns from a larger one with the same tokens. With no `data_dir`, the rows are the built-in general
# prompts, to which the teacher writes the replies. `eval_loss` is the student's divergence from the teacher.

base_model: HuggingFaceTB/SmolLM2-135M-Instruct
objective: distill
teacher: {model: HuggingFaceTB/SmolLM2-360M-Instruct}
max_completion_length: 48

train_rows: 96
val_rows: 16
train_batch_size: 4
num_epochs: 1
learning_rate: 1.0e-3
eval_steps: 12
