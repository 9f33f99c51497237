"""The transformer, its KV cache, its tokenizer, and reading and writing checkpoints."""
