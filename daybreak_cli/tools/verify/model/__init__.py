"""Compares a model with a reference implementation inside this process, with no servers.

Values are compared at "points": named values in the forward pass, such as a module's input or output.

`checks` runs the stages. `weights` checks the checkpoint. The expected values for a `sample` input come from
a `golden` file, `transformers_reference` or `torch_reference`. `model_under_test` runs Daybreak's model,
`hooks` intercepts its operator calls, and `compare` judges each point with `tolerances` and `ties`. `logits`
checks the end-to-end output, and `profile` times the operators.
"""
