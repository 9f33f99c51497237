# TinyStories on a CPU: block diffusion with blocks of 4. See docs/results.md.
model: tiny
family: block
block_size: 4
data: roneneldan/TinyStories
streaming: true
out: runs/tinystories-block4
seq_len: 256
batch_size: 8
steps: 2500
