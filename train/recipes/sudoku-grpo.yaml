# GRPO from sudoku-start. For diffusion, add --estimator replay --schedule remasking=left_to_right.
objective: grpo
out: runs/sudoku-grpo
model: runs/sudoku-start
data: sudoku:blanks=4,rows=8000
dtype: float32
max_new_tokens: 20
sample_batch_size: 512
warmup_steps: 10
decay_share: 0.5
betas: [0.9, 0.99]
validation_size: 200
batch_size: 128
steps: 300
lr: 0.0003
kl_weight: 0
eval_every: 25
