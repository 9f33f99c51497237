# Speed against the quality of samples, for `diffusionlm bench`. Pass the autoregressive twin as --baseline.
quality: generation
limit: 32
new_tokens: [127]
batch_sizes: [1, 4, 32]
schedules:
  - remasking=random,tokens_per_step=1
  - remasking=random,tokens_per_step=2
  - remasking=random,tokens_per_step=4
  - remasking=random,tokens_per_step=8
