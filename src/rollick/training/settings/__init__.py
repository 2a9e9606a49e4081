"""How a setting is declared and read. Nothing here imports torch."""
