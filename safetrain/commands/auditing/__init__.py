"""Finding wrong labels: folds, and near-duplicates."""
