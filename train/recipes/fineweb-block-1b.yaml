# NOT RUN: no GPU was available, so its settings are untuned. docs/scaling.md estimates its memory.
#   accelerate launch --config_file train/accelerate/multi-gpu.yaml train/run.py --config train/recipes/fineweb-block-1b.yaml
model: 1b
family: block
block_size: 16
data: HuggingFaceFW/fineweb-edu
subset: sample-100BT
streaming: true
tokenizer: HuggingFaceTB/SmolLM2-135M
out: runs/fineweb-block-1b
seq_len: 2048
batch_size: 256
accumulation: 8
steps: 40000
lr: 4e-4
warmup_steps: 2000
eval_every: 1000
save_every: 1000
resume: true
