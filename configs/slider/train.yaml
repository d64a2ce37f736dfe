# A slider from two sentences, with no data: it is trained on the built-in general prompts.
# At 1 the model replies as it does when it is told `more`, and at -1 as when it is told `less`.

base_model: HuggingFaceTB/SmolLM2-135M-Instruct
objective: slider
slider:
  more: Answer in one short sentence.
  less: Answer at length, with many details and examples.
