# Open-ended text. Ranking by confidence favours repetition, so this reveals in random order.
temperature: 0.8
remasking: random
