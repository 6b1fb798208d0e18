"""Write a deployment: its certificates, the sites' kits, and Compose projects."""
