"""The private engine that every other package stands on."""
