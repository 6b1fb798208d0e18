"""Test, on a site's own cases, whether what a server stored shows who was trained on."""
