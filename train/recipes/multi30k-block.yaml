# Multi30k, German to English, on a CPU: block diffusion. See docs/results.md.
# Pass --data and --validation_data: files with src and trg columns.
model: mini
family: block
block_size: 4
out: runs/multi30k-block
vocab_size: 8192
seq_len: 96
batch_size: 64
optimiser: muon
lr: 0.0025
decay_share: 0.7
steps: 4000
eval_every: 500
