"""The vision service, which runs a model's vision encoder and gives image embeddings to workers.

`service` implements the calls. It looks for an image in its `cache`, then in the store nodes through
`stored`, and otherwise encodes it through the `batcher`.
"""
