# A LoRA that teaches the byte model to shout. Train that first, where this file looks for it:
#   loradeck train configs/bytes --run-dir configs/bytes/runs/first

base_model: ../bytes/runs/first/model
data_dir: shouts.txt # model-written
lora: {r: 8, alpha: 16}
learning_rate: 5.0e-3
train_batch_size: 8
num_epochs: 25
eval_steps: null
save_steps: null
probes: ["P", "W", "T"]
