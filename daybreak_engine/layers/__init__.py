"""Holds the layers that the model families share. They compute through a backend's operators.

`basic` has embeddings, norms and linear layers. `attention`, `mla`, `gated_delta` and `kda` are the kinds of
attention, and `context_parallel` runs the first two across ranks. `feed_forward` and `experts` are the MLPs,
`residuals` has learned residual connections, and `vision` the parts of vision encoders. `context` is the
state that one forward pass hands to all of them.

A layer's constructor only declares its weights in a `WeightScope` (see `parameters`). The weight loader
fills them in later. `expert_load` counts the tokens that are routed to each expert.
"""
