# Reveal every token that the model is sure of. Check the quality on your own task: see docs/sampling.md.
threshold: 0.9
