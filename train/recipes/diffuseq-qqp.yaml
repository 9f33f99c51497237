# The DiffuSeq paper's settings for QQP. It has not been run at this size. The data files are the
# authors' own. Sample with sample/recipes/diffuseq.yaml. docs/embedding.md lists what differs.
model: base
family: embedding
tokenizer: google-bert/bert-base-uncased
data: QQP/train.jsonl
validation_data: QQP/valid.jsonl
out: runs/diffuseq-qqp
seq_len: 128
answer_length: 127
embedding_width: 128
embedding_loss: diffuseq
noise_schedule: sqrt
diffusion_steps: 2000
importance_sampling: true
normalise_embeddings: false
self_conditioning: false
absorbing: false
batch_size: 2048
accumulation: 8
steps: 50000
lr: 0.0001
warmup_steps: 0
decay_share: 1
betas: [0.9, 0.999]
weight_decay: 0
max_grad_norm: 0
ema: 0.9999
seed: 102
eval_every: 1000
save_every: 1000
