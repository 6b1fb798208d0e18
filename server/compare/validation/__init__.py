"""`fedsim validate`: what the other hospitals' model does at each one that is left out."""
