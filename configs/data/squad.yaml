# Questions about Wikipedia paragraphs (Rajpurkar et al., 2016).
path: rajpurkar/squad
