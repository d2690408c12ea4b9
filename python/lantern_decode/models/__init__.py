"""Target models, their tokenizers, and the EAGLE network that drafts for them."""
