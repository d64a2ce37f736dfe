# One adapter for two tasks. Train ../cleanup and ../tickets first: each then teaches on its own rows.
# `loradeck init DIR --fuse A B` writes such a file for any runs, and also starts the new adapter from their sum.

base_model: HuggingFaceTB/SmolLM2-135M-Instruct
objective: distill
data_dir:
  - path: ../dictation.csv
    system_prompt: Clean up the dictated text.
    rows: 80
    teacher:
      adapters: {cleanup: {path: ../cleanup}}
  - path: ../tickets/tickets.csv
    system_prompt: Name the team for this message.
    teacher:
      adapters: {tickets: {path: ../tickets}}

learning_rate: 1.0e-3
max_steps: 40
