# A drafter for SmolLM2-135M-Instruct, from GSM8K's training questions. See docs/drafting.md.
model: HuggingFaceTB/SmolLM2-135M-Instruct
objective: draft
data: openai/gsm8k:train[:6144]
subset: main
chat: true
out: runs/smollm2-drafter
steps: 2000
optimiser: muon
lr: 0.002
decay_share: 0.6
validation_size: 64
