# TinyStories on a CPU: block diffusion with blocks of 16. See docs/results.md.
model: tiny
family: block
block_size: 16
data: roneneldan/TinyStories
streaming: true
out: runs/tinystories-block16
seq_len: 256
batch_size: 8
steps: 2500
