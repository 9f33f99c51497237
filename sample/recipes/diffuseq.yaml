# The DiffuSeq paper's sampler, for an embedding model.
sampler: ddpm
steps: 2000
temperature: 1
clamp: true
mbr: 10
