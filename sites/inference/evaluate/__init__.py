"""Score a model on a hospital's own labelled cases."""
