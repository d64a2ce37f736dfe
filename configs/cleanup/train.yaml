# A dictation cleaner: "um so the the meeting is uh on tuesday" becomes "So the meeting is on Tuesday."
# Save this file while the workbench is open, and it follows. The Config view lists every key.

base_model: HuggingFaceTB/SmolLM2-135M-Instruct
data_dir: data # made from seed.txt, as data.yaml and inject.yaml say
system_prompt: Clean up the dictated text.
keep: 1.0 # Its replies to anything else stay those of the base model.

lora:
  r: 16
  alpha: 32
  dropout: 0.05
  target_modules: all-linear # or a list, such as [q_proj, v_proj]

# These are live: a running job takes them from its next step.
learning_rate: 5.0e-4
lr_scheduler_type: cosine
num_epochs: 1.5
eval_steps: 15
save_steps: 15

train_batch_size: 8
