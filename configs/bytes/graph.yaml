# 256 bytes and one token that ends a text go in, and their logits come out.
- label: byte model
- through: {embedding: {name: embed, count: 257, width: 96}}
- tag: embedded

# An alias repeats the text, so each block has weights of its own. A loop would share them.
- through: &block
    - label: block
    - also:
        - through: {rms_norm: {width: 96}}
        - through: {attention: {width: 96, heads: 4}}
    - also:
        - through: {rms_norm: {width: 96}}
        - through: {mlp: {width: 96, inner: 256}}
- through: *block

- through: {rms_norm: {name: norm, width: 96}}
- tag: hidden
- through: {linear: {name: head, input: 96, output: 257, bias: false}}
