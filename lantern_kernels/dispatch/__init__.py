"""The choice of a back end for each call, and registration with torch.compile."""
