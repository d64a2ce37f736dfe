# A classifier, which sends a shop's messages to one of five teams. A model wrote and labelled the rows.

base_model: HuggingFaceTB/SmolLM2-135M-Instruct
data_dir: tickets.csv
system_prompt: Name the team for this message.

learning_rate: 1.0e-3
max_steps: 40
