- label: SmolLM2, edited
- through: {base: model.embed_tokens}
- through: {layers: {from: 0, to: 13}}

# Two layers run twice, with the same weights.
- loop:
    body: {layers: {from: 14, to: 15}}
    for_n: 2
- tag: looped

# For each token, a router weighs the stream as it is against the stream with a new block added.
- gate:
    router:
      - through: {rms_norm: {name: router_norm, width: 576}}
      - through: {softmax_router: {name: router, width: 576, branches: 2}}
    branches:
      - identity
      - - label: new block
        - also:
            - through: {rms_norm: {name: block.norm, width: 576}}
            - through: {linear: {name: block.up, input: 576, output: 256}}
            - through: silu
            # It starts at zero, so at first the block changes nothing.
            - through: {linear: {name: block.down, input: 256, output: 576, init: zeros}}
- tag: gated

# Layers 16 and 17 are dropped.
- through: {layers: {from: 18, to: 29}}
- through: {base: model.norm}
- through: {base: lm_head}
