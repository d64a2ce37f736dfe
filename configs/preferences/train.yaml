# DPO: the model learns to clean up dictation from pairs of a good and a bad reply.

base_model: HuggingFaceTB/SmolLM2-135M-Instruct
# The chosen replies are the model-written sentences of ../cleanup, and the prompts are those after its inject.yaml.
# A rejected reply was sampled from the base model, or is the sentence with its fillers left in, cut short, or in lower case.
data_dir: pairs.jsonl
system_prompt: Clean up the dictated text.

objective: dpo
beta: 0.3

learning_rate: 1.0e-4
num_epochs: 1
train_batch_size: 4 # pairs
eval_steps: 20
