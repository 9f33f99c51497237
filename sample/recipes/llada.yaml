# LLaDA's semi-autoregressive sampler, for a masked model.
max_new_tokens: 128
steps: 128
block_size: 32
remasking: low_confidence
