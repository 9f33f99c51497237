# SmolLM2-135M adapted to block diffusion on a CPU. See docs/results.md.
model: HuggingFaceTB/SmolLM2-135M
family: block
block_size: 4
logit_shift: true
complementary_masks: true
noise_range: [0.15, 0.85]
data: roneneldan/TinyStories
streaming: true
out: runs/smollm2-block
seq_len: 256
batch_size: 3
steps: 180
lr: 0.0003
warmup_steps: 20
decay_share: 0.6
validation_size: 6
eval_every: 60
save_every: 60
