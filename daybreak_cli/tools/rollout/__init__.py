"""Implements `daybreak rollout`: tries a revision as a canary, then promotes it or rolls it back.

`run` drives a rollout and prints its report. `canary` is the canary phase, which calls the gateway through
`admin_client`, sends the fixed `prompts`, and judges the results with `checks` and their `statistics`.
"""
