# NOT RUN: no GPU was available, so its settings are untuned. docs/scaling.md estimates its memory.
#   accelerate launch --config_file train/accelerate/multi-node.yaml train/run.py --config train/recipes/fineweb-block-8b.yaml
model: 8b
family: block
block_size: 16
data: HuggingFaceFW/fineweb-edu
subset: sample-100BT
streaming: true
tokenizer: HuggingFaceTB/SmolLM2-135M
out: runs/fineweb-block-8b
seq_len: 2048
batch_size: 1024
accumulation: 32
steps: 40000
lr: 3e-4
warmup_steps: 2000
gradient_checkpointing: true
eval_every: 1000
save_every: 1000
resume: true
