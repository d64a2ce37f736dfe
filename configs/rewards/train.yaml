# GRPO: the model learns to clean up dictation from rewards for its own replies, and is never shown a right one.

base_model: HuggingFaceTB/SmolLM2-135M-Instruct
data_dir: ../preferences/pairs.jsonl
columns: {prompt: prompt, completion: chosen} # The rewards compare a reply with this.
system_prompt: Clean up the dictated text.

objective: grpo
rewards:
  - chrf
  - {type: command, name: words, command: python3 reward.py}
num_generations: 8
train_batch_size: 16 # replies, which is two prompts
max_completion_length: 24

lora: {dropout: 0}
learning_rate: 3.0e-4
max_steps: 60
eval_steps: 15
