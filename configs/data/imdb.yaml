# Film reviews, positive or negative (Maas et al., 2011).
path: stanfordnlp/imdb
