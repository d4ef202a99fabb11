"""Implements Anthropic's Messages API.

`bodies` parses requests, with their messages and content blocks in `blocks`. `schemas` declares the replies,
and `replies` builds a message and its events.
"""
