"""From a live Brevitas model to a checkpoint. The only package that imports Brevitas."""
