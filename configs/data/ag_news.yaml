# News in four topics (Zhang et al., 2015).
path: fancyzhx/ag_news
