"""A small trained model that needs no download."""
