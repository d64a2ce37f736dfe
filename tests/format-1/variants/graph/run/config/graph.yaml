- through: {base: model.embed_tokens}
- tag: embedded
- loop:
    body: {layers: {from: 0, to: 0}}
    for_n: 2
- gate:
    router: {softmax_router: {name: router, width: 64, branches: 2}}
    branches:
      - identity
      - - also:
            - through: {layer_norm: {name: block.norm, width: 64}}
            - through: {mlp: {name: block.mlp, width: 64, inner: 4, activation: gelu}}
            - through: {dropout: 0.2}
- through: state_add
- using: [embedded]
- split: [identity, tanh]
- merge: mean
- through: {layers: {from: 1, to: 1}}
- through: {base: model.norm}
- through: {base: lm_head}
