# A briefly fine-tuned start for post-training. See docs/results.md for each family's steps.
model: micro
family: ar
data: sudoku:blanks=4,rows=8000
out: runs/sudoku-start
dtype: float32
seq_len: 64
batch_size: 32
steps: 120
validation_size: 64
