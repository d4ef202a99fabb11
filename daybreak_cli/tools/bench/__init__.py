"""Implements `daybreak bench`, a load generator for any OpenAI-compatible server.

`workload` generates the requests, `load` sends and times them, `report` computes and shows the figures, and
`run` ties the three together.
"""
