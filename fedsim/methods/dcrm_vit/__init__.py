"""DCRM-ViT: one model whose parameters are set for each image."""
