# The DiffuSeq paper's sampler, for an embedding model.
sampler: ddpm
steps: 2000
clamp: true
mbr: 10
