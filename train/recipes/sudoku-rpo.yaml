# Iterative RPO from sudoku-start. The answers are short, so the margin saturates sooner than by default.
objective: rpo
out: runs/sudoku-rpo
model: runs/sudoku-start
data: sudoku:blanks=4,rows=8000
dtype: float32
max_new_tokens: 20
sample_batch_size: 512
warmup_steps: 10
decay_share: 0.5
betas: [0.9, 0.99]
validation_size: 200
batch_size: 32
steps: 300
lr: 0.001
group_size: 4
round_steps: 50
round_prompts: 400
beta: 1
preference_weight: 0.05
eval_every: 25
