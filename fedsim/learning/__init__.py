"""How a site learns, and how what it learnt is passed on."""
