"""The default method: DK-DDIL's adapters, mixed by DCRM-ViT's router."""
