# TinyStories on a CPU: the autoregressive twin. See docs/results.md.
model: tiny
family: ar
data: roneneldan/TinyStories
streaming: true
out: runs/tinystories-ar
seq_len: 256
batch_size: 8
steps: 2500
