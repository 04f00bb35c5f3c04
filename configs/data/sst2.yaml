# Sentences from film reviews, positive or negative (Socher et al., 2013). The test labels are withheld.
path: stanfordnlp/sst2
text: sentence
unlabelled: "-1"
