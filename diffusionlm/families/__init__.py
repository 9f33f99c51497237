"""Model families: what is noised, who sees whom, and how decoding is laid out."""
