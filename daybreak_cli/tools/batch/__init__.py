"""Implements `daybreak batch`, which answers a file of requests in OpenAI's batch format.

`records` parses the input file, `results` keeps the output file, and `run` sends each record that has no
result yet.
"""
