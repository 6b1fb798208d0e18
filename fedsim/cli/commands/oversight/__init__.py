"""What a data-protection officer asks for. These commands touch both sites and server."""
