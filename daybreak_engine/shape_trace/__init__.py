"""What a model needs and costs, learnt from its own declarations and forward pass, with no weights."""
