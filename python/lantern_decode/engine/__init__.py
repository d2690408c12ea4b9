"""The decoding engine. step.py is the place to start: it holds one step, for every method.

A *row* is a sequence that the model runs, and a request has two under guidance. A *position* is a
token's number in its image, and a *slot* is an entry of the KV cache. Shapes use B for requests, R
for rows, N for a tree's nodes and V for the vocabulary.
"""
