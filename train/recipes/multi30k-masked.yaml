# Multi30k, German to English, on a CPU: masked diffusion. See docs/results.md.
# Point data and validation_data at files with src and trg columns.
model: mini
family: masked
answer_length: 28
data: multi30k/train.jsonl
validation_data: multi30k/valid.jsonl
out: runs/multi30k-masked
vocab_size: 8192
seq_len: 96
batch_size: 64
optimiser: muon
lr: 0.0025
decay_share: 0.7
steps: 5000
eval_every: 500
