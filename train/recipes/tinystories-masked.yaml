# TinyStories on a CPU: masked diffusion. See docs/results.md.
model: tiny
family: masked
data: roneneldan/TinyStories
streaming: true
out: runs/tinystories-masked
seq_len: 256
batch_size: 8
steps: 2500
