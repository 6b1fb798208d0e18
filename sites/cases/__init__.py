"""A site's cases as they are decoded, fingerprinted and split."""
